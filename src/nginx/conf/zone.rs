//! A zone of the registry, with its variables compiled for one block.

use std::cell::Cell;
use std::ops::Deref;
use std::rc::Rc;

use super::key::ZoneKey;
use crate::config::ResolvedZone;
use crate::nginx::registry;
use crate::nginx::sys::value::ComplexValue;

/// `burst=$variable`.
#[derive(Clone, Copy)]
pub struct VariableBurst {
    pub value: ComplexValue,
    pub delay_after: Option<u32>,
}

pub struct Zone {
    pub(super) registered: Rc<registry::Zone>,
    pub key: ZoneKey,
    /// Identifies it in a 32-bit set of zones: `1 << (index % 32)`.
    pub bit: u32,
    pub plan: Option<ComplexValue>,
    pub label: Option<ComplexValue>,
    pub anchor: Option<ComplexValue>,
    pub overage: Option<ComplexValue>,
    /// The first `burst=$variable` among its limits, which a lookup evaluates.
    pub burst: Cell<Option<VariableBurst>>,
    pub resolved: ResolvedZone,
}

impl Deref for Zone {
    type Target = registry::Zone;

    #[inline(always)]
    fn deref(&self) -> &registry::Zone {
        &self.registered
    }
}
