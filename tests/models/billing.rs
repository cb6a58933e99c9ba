//! Models of the billing rows: the lock-free charge against each kind of locked write.

use std::sync::Arc;

use jiff::tz::TimeZone;

use crate::atomics::AtomicU32;
use crate::limiter::billing::{
    ColdRow, Host, HotRow, Plan, Receipt, ReplicationRow, Request, Row, RowKey, Rows, RowsHeader,
    RowsLayout, RowsParts,
};
use crate::limiter::calendar::{Calendar, CalendarUnit, Schedule};
use crate::limiter::key::Secret;
use crate::limiter::lock::LockHost;
use crate::limiter::permits::Decision;
use crate::limiter::time::{DAY, Millis};
use crate::{START, make_key, run_model, zeroed_vec};

const LAYOUT: RowsLayout = RowsLayout { capacity: 1 };
const LIMIT: u64 = 3;

struct ModelHost;

impl LockHost for ModelHost {
    fn get_process_id(&self) -> u32 {
        1
    }

    fn wait_for_lock(&self, _: u32, _: u32) -> bool {
        loom::thread::yield_now();
        false
    }
}

impl Host for ModelHost {
    fn lock_host(&self) -> &dyn LockHost {
        self
    }

    fn allocate_row(&self, _: usize) -> bool {
        true
    }

    fn report_loss(&self, _: &Row, _: &str) {}
}

struct Memory {
    header: Box<RowsHeader>,
    buckets: Vec<AtomicU32>,
    hints: Vec<AtomicU32>,
    hot: Vec<HotRow>,
    cold: Vec<ColdRow>,
    replication: Vec<ReplicationRow>,
}

impl Memory {
    fn create() -> Arc<Self> {
        Arc::new(Self {
            header: Box::default(),
            buckets: zeroed_vec(LAYOUT.bucket_count()),
            hints: zeroed_vec(LAYOUT.hint_count()),
            hot: zeroed_vec(LAYOUT.row_count()),
            cold: zeroed_vec(LAYOUT.row_count()),
            replication: zeroed_vec(LAYOUT.row_count()),
        })
    }

    fn rows(&self) -> Rows<'_> {
        Rows::new(RowsParts {
            layout: LAYOUT,
            unit: CalendarUnit::Day,
            secret: Secret([0, 0]),
            header: &self.header,
            buckets: &self.buckets,
            hints: &self.hints,
            hot: &self.hot,
            cold: &self.cold,
            replication: &self.replication,
            host: &ModelHost,
        })
    }
}

/// The body of one simulated process. It returns the number of admitted requests.
type Process = fn(&Rows) -> u64;

fn check_model(prepare: fn(&Rows), processes: [Process; 2], check: fn(&Rows, u64)) {
    // A locked write has about 100 atomic accesses, so a second preemption would take minutes.
    run_model(
        1,
        move || {
            let memory = Memory::create();
            prepare(&memory.rows());
            memory
        },
        processes
            .map(|process| move |memory: &Memory| process(&memory.rows()))
            .into(),
        move |memory, sum| check(&memory.rows(), sum),
    );
}

fn make_calendar() -> Calendar {
    Calendar::new(LIMIT, Schedule::intern(CalendarUnit::Day, TimeZone::UTC))
}

fn make_row_key(key_index: u64) -> RowKey {
    RowKey {
        fingerprint: make_key(key_index),
        id: key_index.into(),
    }
}

fn reserve(rows: &Rows, key_index: u64, cost: u64, now: Millis) -> Option<Receipt> {
    let request = Request {
        key: make_row_key(key_index),
        calendar: &make_calendar(),
        plan: Plan::Limit(LIMIT),
        cost,
    };
    rows.acquire(&request, now, &mut Decision::default())
}

fn get_row(rows: &Rows, key_index: u64, now: Millis) -> Row {
    (rows.get(key_index.into(), &make_calendar(), now)).unwrap_or_default()
}

const ACQUIRE_ONE: Process = |rows| reserve(rows, 0, 1, START).is_some().into();

#[test]
fn keeps_charge_and_refund_during_locked_write() {
    const SETTLE: Process = |rows| {
        let receipt = reserve(rows, 0, 2, START).unwrap();
        rows.settle(make_row_key(0), &make_calendar(), receipt, 1, START);
        1
    };
    const ADD_CREDIT: Process = |rows| {
        rows.update(0, &make_calendar(), START, |row| row.current.credit += 5);
        0
    };
    check_model(
        |rows| _ = ACQUIRE_ONE(rows),
        [SETTLE, ADD_CREDIT],
        |rows, _| {
            let period = get_row(rows, 0, START).current;
            assert_eq!((period.charged, period.refunded, period.credit), (3, 1, 5));
        },
    );
}

#[test]
fn never_decides_on_partly_written_row() {
    // The key is at its limit both before and after the write.
    const RAISE_USAGE_AND_CREDIT: Process = |rows| {
        rows.update(0, &make_calendar(), START, |row| {
            (row.current.remote, row.current.credit) = (10, 10);
        });
        0
    };
    check_model(
        |rows| _ = reserve(rows, 0, LIMIT, START),
        [ACQUIRE_ONE, RAISE_USAGE_AND_CREDIT],
        |_, admitted_count| assert_eq!(admitted_count, 0),
    );
}

#[test]
fn counts_charge_in_one_period_during_rollover() {
    const ACQUIRE_NEXT_DAY: Process = |rows| reserve(rows, 0, 1, START + DAY).is_some().into();
    check_model(
        |rows| _ = ACQUIRE_ONE(rows),
        [ACQUIRE_ONE, ACQUIRE_NEXT_DAY],
        |rows, _| {
            let row = get_row(rows, 0, START + DAY);
            assert_eq!(row.previous.used() + row.current.used(), 3);
        },
    );
}

#[test]
fn creates_one_row_for_concurrent_first_requests() {
    check_model(
        |_| (),
        [ACQUIRE_ONE, ACQUIRE_ONE],
        |rows, _| {
            assert_eq!(
                (rows.row_count(), get_row(rows, 0, START).current.used()),
                (1, 2)
            )
        },
    );
}

#[test]
fn never_charges_the_key_that_reuses_a_row() {
    const REUSED_AT: Millis = START + 3 * DAY;
    const ACQUIRE_OTHER_KEY: Process = |rows| reserve(rows, 1, 2, REUSED_AT).is_some().into();
    check_model(
        |rows| _ = ACQUIRE_ONE(rows),
        [ACQUIRE_ONE, ACQUIRE_OTHER_KEY],
        |rows, admitted_count| {
            assert_eq!(
                (admitted_count, get_row(rows, 1, REUSED_AT).current.used()),
                (2, 2)
            );
        },
    );
}
