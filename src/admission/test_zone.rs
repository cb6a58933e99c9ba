//! Creates local zones for unit tests.

use std::rc::Rc;

use super::zone::Zone;
use crate::config::ZoneSpec;
use crate::metrics::Counters;
use crate::store::{Clocks, StateFileAccess, StorageOpener, StorageSpec};

/// `limit` is a parameter of `origin_limit_zone`, such as `concurrency=1`.
pub fn create_test_zone(limit: &str) -> Zone {
    let spec = Rc::new(ZoneSpec::parse(&["all", "zone=z:64k", limit]).unwrap());
    let rule = spec.resolve(|_| None).unwrap().rule;
    let opener = StorageOpener {
        access: StateFileAccess::Own,
        owner: "nginx.conf".as_ref(),
        clocks: Clocks {
            monotonic: 0,
            wall: 0,
        },
        open_files: [].into_iter().collect(),
        new_secret: Default::default(),
    };
    let storage_spec = StorageSpec {
        key: "all",
        kind: rule.kind(),
        size_bytes: spec.bytes,
        path: None,
        id_prefix: None,
    };
    let storage = opener.open(&storage_spec, None).unwrap();
    Zone::new(spec, rule, storage, Rc::new(Counters::new().unwrap()))
}
