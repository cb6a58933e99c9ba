//! The script of each kind of limit, and the decoding of its replies.

use std::sync::LazyLock;

use super::billing::{self, RowResult};
use super::limit::Limit;
use super::op::{OpResult, Status};
use crate::fleet::client::wire::{define_script, read_numbers};
use crate::fleet::message::Script;

static WINDOW_SCRIPT: LazyLock<Script> = define_script!(
    include_str!("../scripts/batch.lua"),
    include_str!("../scripts/window_debit.lua"),
    include_str!("../scripts/set_value.lua"),
    include_str!("../scripts/sequence.lua"),
    include_str!("../scripts/usage_common.lua"),
    include_str!("../scripts/window.lua"),
    include_str!("../scripts/usage.lua"),
);

static BUCKET_SCRIPT: LazyLock<Script> = define_script!(
    include_str!("../scripts/batch.lua"),
    include_str!("../scripts/bucket_debit.lua"),
    include_str!("../scripts/set_value.lua"),
    include_str!("../scripts/sequence.lua"),
    include_str!("../scripts/usage_common.lua"),
    include_str!("../scripts/bucket.lua"),
    include_str!("../scripts/usage.lua"),
);

static BILLING_SCRIPT: LazyLock<Script> = define_script!(
    include_str!("../scripts/batch.lua"),
    include_str!("../scripts/billing_debit.lua"),
    include_str!("../scripts/set_value.lua"),
    include_str!("../scripts/sequence.lua"),
    include_str!("../scripts/billing_row.lua"),
    include_str!("../scripts/billing.lua"),
);

/// Operations share a call only if they have the same kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ScriptKind {
    Window,
    Bucket,
    Billing,
}

impl ScriptKind {
    pub fn for_limit(limit: &Limit) -> Self {
        match limit {
            Limit::Window(_) => Self::Window,
            Limit::Bucket(_) => Self::Bucket,
            Limit::Calendar(_) => Self::Billing,
        }
    }

    pub fn script(self) -> &'static Script {
        match self {
            Self::Window => &WINDOW_SCRIPT,
            Self::Bucket => &BUCKET_SCRIPT,
            Self::Billing => &BILLING_SCRIPT,
        }
    }

    /// Returns `None` unless `reply` contains exactly `count` results.
    pub fn decode(self, reply: &[u8], count: usize) -> Option<impl Iterator<Item = OpResult>> {
        let (size, decode): (_, fn(&[u8]) -> _) = match self {
            Self::Window | Self::Bucket => (64, decode_result),
            Self::Billing => (billing::RESULT_SIZE, billing::decode_result),
        };
        (reply.len() == size * count).then(|| reply.chunks(size).filter_map(decode))
    }
}

fn decode_result(bytes: &[u8]) -> Option<OpResult> {
    let ([status, created_at, reset_mark, admitted], bytes) = read_numbers(bytes)?;
    let ([timestamp, level, reset_ms, wait_ms], _) = read_numbers(bytes)?;
    Some(OpResult {
        status: Status::from_code(status),
        created_at,
        reset_mark,
        admitted,
        timestamp,
        level,
        reset_ms,
        wait_ms,
        row: RowResult::default(),
    })
}
