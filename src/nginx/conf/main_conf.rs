//! The configuration of the `http` block.

use std::cell::{Cell, OnceCell};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nginx_sys::{ngx_http_get_variable_pt, ngx_http_upstream_init_peer_pt};

use super::key::{DefinedKey, DirectiveObserver, KeyHeader};
use super::server::ServerConf;
use super::upstream::{Upstream, UpstreamContext, link_queues};
use super::zones::Zones;
use crate::admission::{self, AdaptiveLimit};
use crate::config::{Tier, VariableGraph};
use crate::nginx::registry::Registry;
use crate::nginx::sys::parser::{ConfigFailure, Parser};

/// The last accepted configuration. During a reload, the previous one.
static CURRENT: AtomicPtr<MainConf> = AtomicPtr::new(null_mut());

/// It is modified through `&mut` until its zones are open, and after that only through its cells.
#[derive(Default)]
pub struct MainConf {
    pub zones: Zones,
    pub keys: Vec<Rc<DefinedKey>>,
    pub directive_observer: DirectiveObserver,
    variable_graph: VariableGraph,
    upstreams: OnceCell<Vec<&'static Upstream>>,
    /// The names of the response headers that report a backend load. Unset unless some upstream reads
    /// its responses.
    pub load_headers: OnceCell<Vec<&'static str>>,
    pub key_headers: OnceCell<Vec<KeyHeader>>,
    /// nginx's original handler for the `$http_` variables that are not indexed.
    pub any_header_handler: Cell<ngx_http_get_variable_pt>,
    /// The index of the variable that holds the module's request state.
    pub state_index: Cell<usize>,
    /// The index of `$proxy_host`, if any directive refers to it.
    pub proxy_host_index: Cell<Option<usize>>,
}

impl MainConf {
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: `drop` clears the pointer.
        unsafe { CURRENT.load(Relaxed).as_ref() }
    }

    pub fn iter_upstreams(&self) -> impl Iterator<Item = &'static Upstream> {
        self.upstreams.get().into_iter().flatten().copied()
    }

    pub fn open_zones(&mut self, parser: &Parser) -> Result<(), ConfigFailure> {
        self.variable_graph = self.directive_observer.finish();
        let field_keys = (self.keys.iter()).filter(|key| key.spec.field_variable().is_some());
        let sources = field_keys
            .map(|key| &*key.spec.variable)
            .chain(["origin_limit_model"]);
        self.zones.body_variables = self
            .variable_graph
            .find_dependents(&Vec::from_iter(sources));
        if let Some(previous) = Self::current() {
            self.zones.meters.inherit_counters(&previous.zones.meters);
        }
        self.zones.open(parser, &self.keys)?;
        self.zones.resolve_key_inputs(parser, &self.variable_graph)
    }

    /// Wraps each gated upstream's balancer with `init_peer`. All balancers are initialized at this
    /// point, so the gate is outermost regardless of the order of the directives.
    pub fn open_gates(
        &'static self,
        parser: &Parser,
        init_peer: ngx_http_upstream_init_peer_pt,
    ) -> Result<(), ConfigFailure> {
        // SAFETY: the configuration is being parsed, and the reference ends with this call.
        let registry = unsafe { Registry::from_cycle(parser.cycle()) };
        let mut upstreams: Vec<&Upstream> = Vec::new();
        for &upstream_conf in parser.upstreams() {
            // SAFETY: it is one of this configuration's upstreams, which are fully parsed.
            let Some(server_conf) = (unsafe { ServerConf::from_upstream(upstream_conf) }) else {
                continue;
            };
            let block = &server_conf.upstream_block;
            let Some(location) = &block.location else {
                continue;
            };
            let queue_heads = (block.queue.is_some().then(|| registry.open_queue_heads()))
                .transpose()
                .map_err(|error| location.attach_to_error(error))?;
            // SAFETY: as above, and its `peer` callbacks are not aliased.
            let (name, balancer) = unsafe {
                (
                    (*upstream_conf).host.to_string(),
                    std::mem::replace(&mut (*upstream_conf).peer.init, init_peer),
                )
            };
            let context = UpstreamContext {
                zones: &self.zones,
                keys: &self.keys,
                queue_heads,
                previous: Self::current().and_then(|main_conf| {
                    main_conf.iter_upstreams().find(|other| other.name == name)
                }),
            };
            let upstream = Upstream::new(parser, name, (block, location), balancer, context)?;
            let fair_text = block.queue.as_ref().and_then(|spec| spec.fair.as_ref());
            if let Some((key, text)) = upstream.fair_key.as_ref().zip(fair_text) {
                key.resolve_inputs(parser, &self.variable_graph, text, location)?;
            }
            upstreams.push(server_conf.upstream.get_or_init(|| upstream));
        }
        link_queues(&upstreams)?;
        (registry.queues).extend(
            upstreams
                .iter()
                .filter_map(|upstream| upstream.gate.queue.as_ref()),
        );
        if !upstreams.is_empty() {
            let zones = self.zones.as_slice().iter().map(|zone| &zone.core);
            let origin_zones = zones.filter(|zone| zone.spec.tier == Tier::Origin);
            origin_zones.for_each(admission::attach_reservation_hooks);
        }
        if upstreams.iter().any(|upstream| upstream.reads_responses()) {
            let adaptive_limits = upstreams
                .iter()
                .flat_map(|upstream| upstream.iter_adaptive_limits());
            let names = adaptive_limits.filter_map(AdaptiveLimit::load_header);
            self.load_headers.get_or_init(|| names.collect());
        }
        self.upstreams.get_or_init(|| upstreams);
        Ok(())
    }

    /// Makes this the running configuration.
    pub fn commit(&'static self) {
        CURRENT.store(std::ptr::from_ref(self).cast_mut(), Relaxed);
    }
}

impl Drop for MainConf {
    fn drop(&mut self) {
        let _ = CURRENT.compare_exchange(self, null_mut(), Relaxed, Relaxed);
    }
}
