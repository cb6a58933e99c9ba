//! Permits, grouped by the time of their admission.

use smallvec::SmallVec;

use crate::fleet::usage::limit::Limit;
use crate::limiter::{Millis, Permits};

/// `at` is the admission time of the earliest permit, so no permit expires late.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub at: Millis,
    pub permits: Permits,
}

/// Non-empty batches, sorted by `at`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batches(SmallVec<Batch, 15>);

impl Batches {
    pub fn as_slice(&self) -> &[Batch] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> Permits {
        self.0.iter().map(|batch| batch.permits).sum()
    }

    pub fn newest(&self) -> Option<Millis> {
        self.0.last().map(|batch| batch.at)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub fn add(&mut self, batch: Batch) {
        let older = self.0.iter().rposition(|other| other.at <= batch.at);
        match older {
            _ if batch.permits == 0 => {}
            Some(same) if self.0[same].at == batch.at => self.0[same].permits += batch.permits,
            _ => self.0.insert(older.map_or(0, |older| older + 1), batch),
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|&batch| self.add(batch));
    }

    /// Removes up to `batch.permits` from batches at or before `batch.at`. Returns the number
    /// removed.
    pub fn remove(&mut self, batch: Batch) -> Permits {
        self.remove_since(0, batch)
    }

    /// Like [`Self::remove`], but leaves the batches before `start`.
    pub fn remove_since(&mut self, start: Millis, batch: Batch) -> Permits {
        let mut remaining = batch.permits;
        for other in self
            .0
            .iter_mut()
            .rev()
            .filter(|other| (start..=batch.at).contains(&other.at))
        {
            let removed = remaining.min(other.permits);
            other.permits -= removed;
            remaining -= removed;
        }
        self.0.retain(|other| other.permits > 0);
        batch.permits - remaining
    }

    /// Returns the number of permits removed.
    pub fn remove_before(&mut self, time: Millis) -> Permits {
        let total = self.total();
        self.0.retain(|batch| batch.at >= time);
        total - self.total()
    }

    /// Removes and returns up to `permits` of the oldest permits.
    pub fn take_oldest(&mut self, mut permits: Permits) -> Self {
        let mut taken = Self::default();
        for batch in &mut self.0 {
            let part = permits.min(batch.permits);
            (batch.permits, permits) = (batch.permits - part, permits - part);
            taken.add(Batch {
                permits: part,
                ..*batch
            });
        }
        self.0.retain(|batch| batch.permits > 0);
        taken
    }

    /// Removes batches older than the limit's retention. A bucket's unleaked permits are re-added
    /// at `now`. Returns the number of permits removed.
    #[inline]
    pub fn expire(&mut self, limit: &Limit, now: Millis) -> Permits {
        let mut expired = 0;
        while let Some(&Batch { at, permits }) = self.0.first()
            && at + limit.retention() <= now
        {
            self.0.remove(0);
            expired += permits;
            if let Limit::Bucket(_) = limit {
                let permits = permits.saturating_sub(limit.leak(now - at) / limit.unit());
                self.add(Batch { at: now, permits });
                expired -= permits;
            }
        }
        expired
    }

    /// Returns the level that these batches alone produce at `now`.
    pub fn level(&self, limit: &Limit, now: Millis) -> u64 {
        let (mut level, mut time) = (0_u64, 0);
        for batch in &self.0 {
            level = level.saturating_sub(limit.leak(batch.at - time));
            level = level.saturating_add(batch.permits.saturating_mul(limit.unit()));
            time = batch.at;
        }
        level.saturating_sub(limit.leak(now.saturating_sub(time)))
    }

    /// Returns the admission time of the permit at the 1-based `position`, oldest first.
    pub fn get_admission_time(&self, position: Permits) -> Option<Millis> {
        let mut sum = 0;
        let reaches_position = |batch: &&Batch| {
            sum += batch.permits;
            sum >= position
        };
        self.0.iter().find(reaches_position).map(|batch| batch.at)
    }

    /// Returns the smallest sum of two adjacent batches, and the index of the first.
    pub fn find_smallest_pair(&self) -> Option<(Permits, usize)> {
        let sums = self
            .0
            .windows(2)
            .map(|pair| pair[0].permits + pair[1].permits);
        sums.zip(0..).min()
    }

    pub fn merge_pair(&mut self, first: usize) {
        self.0[first].permits += self.0.remove(first + 1).permits;
    }
}
