//! A session's keys and labels.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::Arguments;

use super::conf::ServerConf;
use super::state::Context;
use crate::admission::{Check, RequestState, Requester};
use crate::config::MeterSpec;
use crate::nginx::adapter::{LimitedClient, format_client_network};
use crate::nginx::conf::key::{DefinedKey, KeyFastPath, ZoneKey};
use crate::nginx::conf::zone::Zone;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::stream::Session;

impl LimitedClient for Session {
    const IS_CONNECTION: bool = true;

    #[inline]
    fn find_state(&self) -> Option<&RefCell<RequestState>> {
        Context::find(self).map(|context| &context.state)
    }

    #[inline(always)]
    fn evaluate_zone_key(&self, key: &ZoneKey) -> &[u8] {
        match (&key.fast_path, self.ipv4_bytes()) {
            (KeyFastPath::BinaryAddress, Some(bytes)) => bytes,
            (KeyFastPath::Network(prefixes), _) => format_client_network(*prefixes, self),
            _ => key.value.evaluate(self),
        }
    }

    fn evaluate_defined_key(&self, key: &DefinedKey) -> &[u8] {
        format_client_network(key.spec.prefixes, self)
    }

    #[inline(always)]
    fn is_key_ambiguous(&self, _: &ZoneKey) -> bool {
        false
    }

    fn is_preflight(&self) -> bool {
        false
    }

    fn count_empty_key(&self, zone: &'static Zone) {
        let mark_zone = |context: &Context| {
            let zones = &context.empty_key_zones;
            zones.replace(zones.get() | zone.bit) & zone.bit == 0
        };
        if Context::find(self).is_none_or(mark_zone) {
            zone.core.count_empty_key(&Worker);
        }
    }

    fn reserve_metered_cost(&self, _: MeterSpec, _: Check) -> Option<Check> {
        unreachable!("the stream block rejects meter=")
    }
}

impl Requester for Session {
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]> {
        let zone = ServerConf::from_session(self).zones().find(zone_name);
        let zone = zone.expect("a session is decided only in the zones of its block");
        // Only sampled sessions evaluate the label, and they must behave like all others.
        let label = (zone.label).map(|label| self.evaluate_without_side_effects(label));
        let get_address = || {
            zone.key
                .format
                .extract_address(self.evaluate_zone_key(&zone.key))
        };
        match label {
            Some(text @ [_, ..]) => text.into(),
            _ => get_address().unwrap_or_default().into_bytes().into(),
        }
    }

    fn log_change(&self, message: Arguments) {
        let level = ServerConf::from_session(self).scope.settings.log_level();
        self.log().write(level as u32, message);
    }
}
