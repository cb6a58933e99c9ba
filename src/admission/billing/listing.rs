//! Lists a zone's rows in pages.

use super::updates::find_anchor;
use crate::admission::event_loop::EventLoop;
use crate::admission::zone::Zone;
use crate::fleet::{Digest, Listing, ListingError, ScanCursor, StoredPeriod, StoredRow};
use crate::limiter::billing::{PeriodUsage, Row};
use crate::limiter::{Calendar, KeyName, Millis};

impl Zone {
    /// Returns up to `page_size` rows from `cursor` on, and the cursor of the next page.
    pub async fn list_rows(
        &self,
        cursor: Option<&[u128]>,
        page_size: usize,
        events: &dyn EventLoop,
    ) -> Result<(Vec<(KeyName, Row)>, Option<Vec<u128>>), ListingError> {
        let Some(redis) = self.redis() else {
            let start_index = match cursor {
                None => 0,
                Some(&[index]) => index as usize,
                Some(_) => return Err(ListingError::InvalidCursor),
            };
            return Ok(self.list_local_rows(start_index, page_size, events.wall_time()));
        };
        let cursor = cursor.map_or(Some(ScanCursor::default()), ScanCursor::from_numbers);
        let prefix = redis.fleet.member().get_key_prefix(redis.id);
        let run_query = async |query| {
            let pending_query = redis.fleet.send_query(query, events.now());
            events.schedule_fleets();
            pending_query.await
        };
        let listing = Listing { prefix, run_query };
        let (rows, next_cursor) = listing
            .fetch_page(cursor.ok_or(ListingError::InvalidCursor)?, page_size)
            .await?;
        let (calendar, now) = (self.rule.expect_calendar(), events.wall_time());
        let rows = rows
            .iter()
            .filter_map(|(id, row)| convert_stored_row(*id, row, calendar, now));
        Ok((
            rows.collect(),
            next_cursor.as_ref().map(ScanCursor::to_numbers),
        ))
    }

    fn list_local_rows(
        &self,
        start_index: usize,
        page_size: usize,
        now: Millis,
    ) -> (Vec<(KeyName, Row)>, Option<Vec<u128>>) {
        let (rows, calendar) = (self.table.billing_rows(), self.rule.expect_calendar());
        let end_index = start_index.saturating_add(page_size);
        let page = (start_index..end_index).filter_map(|index| {
            let row = rows
                .get_at(index, calendar, now)
                .filter(|row| !row.is_hidden)?;
            Some((
                KeyName::new(row.id, rows.get_label_at(index).as_bytes()),
                row,
            ))
        });
        (
            page.collect(),
            (end_index < rows.row_count()).then(|| vec![end_index as u128]),
        )
    }
}

/// Returns the row as it is at `now`, or `None` if it is hidden.
fn convert_stored_row(
    id: Digest,
    stored_row: &StoredRow,
    calendar: &Calendar,
    now: Millis,
) -> Option<(KeyName, Row)> {
    let newest = stored_row.periods[0].filter(|period| !period.is_hidden)?;
    let mut row = Row::new(id);
    row.anchor = match newest.anchor {
        // Release 0.2 stored neither the anchor nor the start.
        0 if newest.start == 0 => find_anchor(calendar, newest.end).unwrap_or(0),
        anchor => anchor,
    };
    let key_calendar = if calendar.has_anchor() {
        *calendar
    } else {
        calendar.with_anchor(row.anchor)
    };
    let convert_period = |stored: StoredPeriod| {
        let start = if stored.start == 0 {
            key_calendar.get_period(stored.end.max(1) - 1).start
        } else {
            stored.start
        };
        let mut period = PeriodUsage::new(start..stored.end);
        (period.plan, period.credit, period.remote) = (stored.plan, stored.credit, stored.used);
        period
    };
    [row.current, row.previous] = stored_row
        .periods
        .map(|period| period.map(convert_period).unwrap_or_default());
    row.advance(calendar, now);
    if row.previous.end != row.current.start {
        row.previous = PeriodUsage::default();
    }
    Some((KeyName::new(id, stored_row.label.as_bytes()), row))
}
