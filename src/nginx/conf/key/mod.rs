//! `origin_limit_key`, and a zone's key.

mod inputs;
mod observer;

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use nginx_sys::{ngx_http_get_variable_pt, ngx_uint_t};

pub use self::inputs::{KeyInputs, ParameterVariable};
pub use self::observer::DirectiveObserver;
use crate::config::{
    KeyFormat, KeySpec, PrefixLengths, VariableGraph, iter_variable_names, parse_single_variable,
};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation};
use crate::nginx::sys::value::ComplexValue;

/// A bit set of the headers and query arguments that keys read.
pub type HeaderSet = u32;

/// One `origin_limit_key`.
pub struct DefinedKey {
    pub spec: KeySpec,
    /// The variable of the header or the field that holds the credential.
    pub header: Option<ComplexValue>,
    /// Marks a request whose `query=` argument or `field=` has conflicting values.
    pub argument_bit: Cell<HeaderSet>,
}

impl DefinedKey {
    pub fn new(parser: &Parser, spec: KeySpec) -> Result<Self, ConfigFailure> {
        let name = spec.header_variable().or(spec.field_variable());
        let index = name.map(|name| parser.get_variable_index(&name));
        let header = index.transpose()?.map(ComplexValue::Variable);
        Ok(Self {
            spec,
            header,
            argument_bit: Cell::new(0),
        })
    }
}

/// A header on which some zone's key may depend. The module replaces its variable's handler.
pub struct KeyHeader {
    /// As in the name of its variable, without `http_`.
    pub name: String,
    pub bit: HeaderSet,
    pub nginx_handler: ngx_http_get_variable_pt,
    pub nginx_data: ngx_uint_t,
}

/// Common keys are read directly, which avoids nginx's variable lookup.
pub enum KeyFastPath {
    None,
    BinaryAddress,
    Network(PrefixLengths),
    Defined(Rc<DefinedKey>),
}

pub struct ZoneKey {
    pub value: ComplexValue,
    pub fast_path: KeyFastPath,
    pub format: KeyFormat,
    /// Set if it reads an `$arg_NAME` or a `$cookie_NAME`.
    pub inputs: OnceCell<Box<KeyInputs>>,
    /// Marks a request in which an argument of `inputs` has conflicting values.
    pub argument_bit: Cell<HeaderSet>,
    /// The headers and arguments that it may depend on. Known once the configuration is accepted.
    pub headers: Cell<HeaderSet>,
    /// `$http_authorization`, if that is one of them.
    pub authorization: Cell<Option<ComplexValue>>,
    /// Whether the key expression references `$http_authorization` directly.
    pub references_authorization: bool,
}

impl ZoneKey {
    /// Also returns the identifier of the zone's stored counts.
    pub fn new(text: &str, value: ComplexValue, defined: &[Rc<DefinedKey>]) -> (Self, String) {
        let name = parse_single_variable(text);
        let defined = (defined.iter()).find(|key| Some(&key.spec.variable) == name.as_ref());
        let format = defined.map_or_else(
            || KeyFormat::from_key_expression(text),
            |key| key.spec.format(),
        );
        let shortcut = match (format, defined) {
            (KeyFormat::BinaryAddress, _) => KeyFastPath::BinaryAddress,
            (KeyFormat::Network(prefixes), _) => KeyFastPath::Network(prefixes),
            (_, Some(key)) => KeyFastPath::Defined(Rc::clone(key)),
            (_, None) => KeyFastPath::None,
        };
        let key = Self {
            value,
            fast_path: shortcut,
            format,
            inputs: OnceCell::new(),
            argument_bit: Cell::new(0),
            headers: Cell::new(0),
            authorization: Cell::new(None),
            references_authorization: iter_variable_names(text)
                .any(|name| name == "http_authorization"),
        };
        (
            key,
            defined.map_or_else(|| text.to_owned(), |key| key.spec.storage_identity()),
        )
    }

    /// Finds what `text`, this key's source text, is computed from. Warns if it reads the body
    /// too early.
    pub fn resolve_inputs(
        &self,
        parser: &Parser,
        graph: &VariableGraph,
        text: &str,
        location: &SourceLocation,
    ) -> Result<(), ConfigFailure> {
        if (graph.find_dependencies(text).iter()).any(|name| name == "request_body") {
            let message = format_args!(
                "the key \"{text}\" reads $request_body, which is empty until the body is read and \
                 for a body in a file, so requests skip the limit: use origin_limit_key with field="
            );
            parser.warn(location, message);
        }
        let reads_field = |value: &String| {
            (graph.find_dependencies(value).iter())
                .any(|name| parser.has_variable(&KeySpec::format_field_variable(name)))
        };
        let is_assigned_early =
            |name: &&String| graph.get_assignments(name).iter().any(reads_field);
        if let Some(name) = graph.find_dependencies(text).iter().find(is_assigned_early) {
            let message = format_args!(
                "the key \"{text}\" reads ${name}, which \"set\" assigns before the request body is \
                 read, unless client_body_early_read is on: use map instead"
            );
            parser.warn(location, message);
        }
        if let Some(inputs) = KeyInputs::resolve(parser, graph, text)? {
            self.inputs.get_or_init(|| inputs.into());
        }
        Ok(())
    }
}
