//! The configuration of the `stream` block and of its servers.

use std::rc::Rc;

use crate::config::Tier;
use crate::nginx::conf::key::DefinedKey;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::zones::Zones;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::stream::{ContentHandler, Session};

pub const TIERS: [Tier; 2] = [Tier::Edge, Tier::Origin];

/// It is modified through `&mut` until its zones are open.
#[derive(Default)]
pub struct StreamConf {
    pub zones: Zones,
    pub keys: Vec<Rc<DefinedKey>>,
}

#[derive(Default)]
pub struct ServerConf {
    pub scope: Scope,
    /// Set when the block is merged.
    zones: Option<&'static Zones>,
    /// The handler of `proxy_pass` or `return`, if the module has wrapped it.
    pub content_handler: Option<ContentHandler>,
}

impl ServerConf {
    #[inline]
    pub fn from_session(session: &Session) -> &'static Self {
        // SAFETY: `create_srv_conf` stored one in every server.
        unsafe { &*session.server_conf().cast() }
    }

    pub fn zones(&self) -> &'static Zones {
        self.zones.expect("a session's server is merged")
    }

    pub fn has_limits(&self) -> bool {
        (TIERS.iter()).any(|&tier| !self.scope.get_limits(tier).is_empty())
            || !self.scope.bandwidth_limits.is_empty()
    }

    pub fn inherit(
        &mut self,
        parser: &Parser,
        parent: &Self,
        zones: &'static Zones,
    ) -> Result<(), ConfigFailure> {
        self.zones = Some(zones);
        self.scope.inherit(parser, &parent.scope, zones)?;
        let limits = TIERS.iter().flat_map(|&tier| self.scope.get_limits(tier));
        for limit in limits.filter(|limit| self.scope.declares(limit)) {
            for name in limit
                .iter_variables()
                .filter(|name| is_set_after_limits(name))
            {
                let remedy =
                    "limits run before the TLS handshake, and settle= when the session ends";
                limit.warn_unset_variable(parser, &name, remedy);
            }
        }
        Ok(())
    }
}

fn is_set_after_limits(variable: &str) -> bool {
    variable.starts_with("ssl_") || matches!(variable, "bytes_received" | "session_time")
}
