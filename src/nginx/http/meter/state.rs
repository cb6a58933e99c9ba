//! The state of a request whose body is scanned.

use std::cell::{Cell, RefCell};

use crate::admission::Increments;
use crate::config::MeterSpec;
use crate::limiter::Millis;
use crate::meter::{Exchange, Price, RequestScanner};
use crate::nginx::http::state::Context;
use crate::nginx::sys::output::OutputChain;
use crate::nginx::sys::request::Request;

pub struct MeteredLimit {
    pub spec: MeterSpec,
    pub increments: Increments,
}

/// The charges of a request in all of its metered zones.
#[derive(Default)]
pub struct Charges {
    pub price: Price,
    pub limits: Vec<MeteredLimit>,
    /// A stream is checked again at this token count or this time, whichever comes first.
    pub next_check: (u64, Millis),
    pub is_settled: bool,
}

pub struct Metering {
    /// A limit with `meter=` applies. Otherwise the body was scanned only for its model.
    pub is_active: bool,
    /// The request was edited to ask for usage.
    pub hides_usage: bool,
    /// The scanner of a request body that is arriving. Meanwhile `exchange` describes an empty one.
    pub upload: Option<Box<RequestScanner>>,
    pub exchange: Exchange,
    pub charges: Charges,
    pub output: OutputChain,
    /// The field of the [`Context`] that points to this state.
    owner: *const Cell<*const ()>,
}

impl Metering {
    /// Returns `None` for a subrequest. The result must not be borrowed across a call to nginx,
    /// which may evaluate the module's variables.
    #[inline(always)]
    pub fn find(request: &Request) -> Option<&RefCell<Self>> {
        let pointer = Context::find(request)?.metering.get();
        // SAFETY: only `attach` sets the pointer, and `drop` clears it.
        unsafe { pointer.cast::<RefCell<Self>>().as_ref() }.filter(|_| request.is_main())
    }

    /// Returns `None` if allocation fails.
    pub fn attach(request: &Request, exchange: Exchange) -> Option<&RefCell<Self>> {
        let owner = &Context::find_or_create(request)?.metering;
        let metering = request.store_in_pool(RefCell::new(Self {
            is_active: false,
            hides_usage: false,
            upload: None,
            exchange,
            charges: Charges::default(),
            output: OutputChain::new(*request),
            owner,
        }))?;
        owner.set(metering.cast());
        Self::find(request)
    }
}

impl Drop for Metering {
    fn drop(&mut self) {
        // SAFETY: contexts are never freed. This one is recycled by an earlier cleanup of the same
        // pool, which runs later.
        unsafe { (*self.owner).set(std::ptr::null()) };
    }
}
