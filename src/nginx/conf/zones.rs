//! The zones and Redis servers that one top-level block declares.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::key::{DefinedKey, ZoneKey};
use super::meters::Meters;
use super::zone::Zone;
use crate::admission::SettleId;
use crate::config::{ConfigError, RedisSpec, VariableGraph, ZoneSpec};
use crate::nginx::registry::{Redis, Registry, ZoneDeclaration};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation, to_path};
use crate::nginx::sys::value::ComplexValue;

/// A parsed `origin_limit_zone`. It may refer to keys, zones and servers that are declared later.
struct DeclaredZone {
    spec: Rc<ZoneSpec>,
    key: ComplexValue,
    plan: Option<ComplexValue>,
    anchor: Option<ComplexValue>,
    overage: Option<ComplexValue>,
    label: Option<ComplexValue>,
    location: SourceLocation,
}

#[derive(Default)]
pub struct Zones {
    pub meters: Meters,
    /// The variables that have a value only after the request body has been read.
    pub body_variables: HashSet<String>,
    declared: Vec<DeclaredZone>,
    index_by_name: HashMap<String, usize>,
    redis_servers: Vec<Rc<Redis>>,
    opened: Vec<Zone>,
    /// The value of each `settle=`, indexed by [`SettleId`].
    settle_values: RefCell<Vec<ComplexValue>>,
}

impl Zones {
    pub fn parse_zone(&mut self, parser: &Parser, arguments: &[&str]) -> Result<(), ConfigFailure> {
        let mut spec = ZoneSpec::parse(arguments)?;
        spec.state = (spec.state).map(|state| to_path(&parser.cycle().prefix).join(state));
        let compile = |text: Option<&str>| text.map(|text| parser.compile_value(text)).transpose();
        let zone = DeclaredZone {
            key: parser.compile_value(parser.raw_arguments()[1].as_bytes())?,
            plan: compile(spec.plan_variable())?,
            anchor: compile(spec.anchor_variable())?,
            overage: compile(spec.billing.overage_variable.as_deref())?,
            label: compile(spec.label.as_deref())?,
            spec: Rc::new(spec),
            location: parser.source_location(),
        };
        let name = &zone.spec.name;
        if (self.index_by_name.insert(name.clone(), self.declared.len())).is_some() {
            let problem = format_args!("duplicate zone \"{name}\"");
            return Err(ConfigError::conflict(problem, "give each zone its own name").into());
        }
        self.declared.push(zone);
        Ok(())
    }

    pub fn parse_redis(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        let spec = RedisSpec::parse(arguments)?;
        if (self.redis_servers.iter()).any(|other| other.spec.name == spec.name) {
            let problem = format_args!("duplicate origin_limit_redis \"{}\"", spec.name);
            return Err(ConfigError::conflict(problem, "give each its own name").into());
        }
        // SAFETY: the configuration is being parsed, and the reference ends with this call.
        let registry = unsafe { Registry::from_cycle(parser.cycle()) };
        self.redis_servers.push(registry.open_redis(parser, spec)?);
        Ok(())
    }

    pub fn as_slice(&self) -> &[Zone] {
        &self.opened
    }

    pub fn find(&self, name: &str) -> Option<&Zone> {
        self.opened.get(*self.index_by_name.get(name)?)
    }

    /// Like [`Self::find`], but an unknown `name` is an error in the directive at `location`.
    pub fn resolve_name(
        &self,
        name: &str,
        location: &SourceLocation,
    ) -> Result<&Zone, ConfigFailure> {
        self.find(name).ok_or_else(|| {
            location.attach_to_error(format_args!(
                "unknown zone \"{name}\": declare it with origin_limit_zone"
            ))
        })
    }

    pub fn add_settle_value(&self, value: ComplexValue) -> SettleId {
        let mut values = self.settle_values.borrow_mut();
        values.push(value);
        values.len() as SettleId - 1
    }

    #[inline]
    pub fn get_settle_value(&self, id: SettleId) -> ComplexValue {
        self.settle_values.borrow()[id as usize]
    }

    pub fn has_settle_values(&self) -> bool {
        !self.settle_values.borrow().is_empty()
    }

    /// Resolves each declared zone and opens it in the registry, once the block is parsed.
    pub fn open(&mut self, parser: &Parser, keys: &[Rc<DefinedKey>]) -> Result<(), ConfigFailure> {
        // SAFETY: the configuration is being parsed, and the reference ends with this call.
        let registry = unsafe { Registry::from_cycle(parser.cycle()) };
        let opener = Registry::create_opener(parser);
        let find_spec = |name: &str| Some(&*self.declared[*self.index_by_name.get(name)?].spec);
        for (index, declared) in self.declared.iter().enumerate() {
            let DeclaredZone { spec, location, .. } = declared;
            let resolved = (spec.resolve(find_spec)).map_err(|error| {
                location.attach_to_error(format_args!("zone \"{}\": {error}", spec.name))
            })?;
            if let Some(warning) = &resolved.warning {
                parser.warn(location, format_args!("zone \"{}\": {warning}", spec.name));
            }
            let (key, mut key_identity) = ZoneKey::new(&spec.key, declared.key, keys);
            // A bandwidth's bucket counts time, so a rate must not inherit its levels.
            if resolved.bandwidth.is_some() {
                key_identity += " bandwidth";
            }
            let declaration = ZoneDeclaration {
                spec,
                rule: resolved.rule,
                key_identity: &key_identity,
                key_format: key.format,
                redis_servers: &self.redis_servers,
                location,
            };
            self.opened.push(Zone {
                registered: registry.open_zone(&opener, declaration)?,
                key,
                bit: 1 << (index % 32),
                plan: declared.plan,
                anchor: declared.anchor,
                burst: Cell::new(None),
                overage: declared.overage,
                label: declared.label,
                resolved,
            });
        }
        Ok(())
    }

    /// Finds the query arguments and cookies that each open zone's key reads.
    pub fn resolve_key_inputs(
        &self,
        parser: &Parser,
        graph: &VariableGraph,
    ) -> Result<(), ConfigFailure> {
        (self.opened.iter().zip(&self.declared)).try_for_each(|(zone, declared)| {
            (zone.key).resolve_inputs(parser, graph, &declared.spec.key, &declared.location)
        })
    }
}
