//! `origin_limit_redis`.

use std::io;
use std::rc::Rc;

use super::upgrade;
use crate::config::RedisSpec;
use crate::fleet::{Endpoint, Health, Membership};
use crate::nginx::sys::parser::{ConfigFailure, Parser, to_path};

pub struct Redis {
    pub spec: RedisSpec,
    pub endpoint: Endpoint,
    pub health: Rc<Health>,
    pub membership: Rc<Membership>,
}

impl Redis {
    /// `running_servers` belong to the running configuration.
    pub fn new(
        parser: &Parser,
        spec: RedisSpec,
        running_servers: &[Rc<Self>],
    ) -> Result<Self, ConfigFailure> {
        let endpoint = Endpoint::new(&spec, to_path(&parser.cycle().conf_prefix))?;
        let is_same_server = |old: &&Rc<Self>| {
            RedisSpec {
                timeout_ms: spec.timeout_ms,
                ..old.spec.clone()
            } == spec
        };
        let previous = running_servers.iter().find(is_same_server);
        let create_shared_state = || {
            io::Result::Ok((
                Rc::new(Health::new()?),
                Rc::new(Membership::new(spec.nodes)?),
            ))
        };
        let (health, membership) = match previous {
            Some(old) => (old.health.clone(), old.membership.clone()),
            None => create_shared_state().map_err(|error| {
                parser
                    .source_location()
                    .attach_to_error(format_args!("no shared memory: {error}"))
            })?,
        };
        upgrade::export_membership(parser, &spec, &membership)?;
        if previous.is_none() {
            upgrade::inherit_membership(&spec, &membership);
        }
        Ok(Self {
            spec,
            endpoint,
            health,
            membership,
        })
    }
}
