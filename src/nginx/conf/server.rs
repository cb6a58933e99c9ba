//! The module's configuration of a `server` or an `upstream` block, which share one context type in nginx.

use std::cell::{Cell, OnceCell, RefCell};

use nginx_sys::ngx_http_upstream_srv_conf_t;

use super::scope::Scope;
use super::upstream::Upstream;
use super::upstream_block::UpstreamBlock;
use crate::api::UNPROTECTED_WRITES_MESSAGE;
use crate::nginx::sys::parser::{Parser, SourceLocation};
use crate::nginx::sys::process::module_index;
use crate::nginx::sys::request::Request;

#[derive(Default)]
pub struct ServerConf {
    pub upstream_block: UpstreamBlock,
    pub upstream: OnceCell<Upstream>,
    serves_other_content: Cell<bool>,
    /// The API locations to warn about if the server turns out to serve other content.
    pending_warnings: RefCell<Vec<SourceLocation>>,
}

impl ServerConf {
    pub fn from_request(request: Request) -> &'static Self {
        // SAFETY: `create_srv_conf` stored one in every server.
        unsafe { &*request.server_conf().cast() }
    }

    /// Returns `None` for an implicit upstream, which `proxy_pass` creates from an address.
    ///
    /// # Safety
    ///
    /// `upstream` is part of a configuration whose directives are all parsed.
    pub unsafe fn from_upstream(
        upstream: *mut ngx_http_upstream_srv_conf_t,
    ) -> Option<&'static Self> {
        // SAFETY: `create_srv_conf` stored one in every block.
        unsafe {
            let confs = (*upstream).srv_conf;
            (!confs.is_null()).then(|| &*(*confs.add(module_index())).cast())
        }
    }

    /// Whether it has no `root` and only API and metrics locations, in which case no proxy is
    /// expected to forward requests to it.
    pub fn is_only_monitoring(&self) -> bool {
        !self.serves_other_content.get()
    }

    /// Must be called with the `scope` of the server block and of each location, when it is merged.
    pub fn add_block(&self, parser: &Parser, scope: &Scope) {
        let mut pending_warnings = self.pending_warnings.borrow_mut();
        if scope.is_monitoring {
            let api = scope
                .api
                .iter()
                .filter(|api| api.access.requires_dedicated_server());
            pending_warnings.extend(api.map(|api| api.location.clone()));
        } else if parser.is_in_location() || parser.has_custom_root() {
            self.serves_other_content.set(true);
        }
        if !self.is_only_monitoring() {
            for location in pending_warnings.drain(..) {
                parser.warn(&location, UNPROTECTED_WRITES_MESSAGE);
            }
        }
    }
}
