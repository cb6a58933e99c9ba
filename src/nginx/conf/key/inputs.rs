//! The query arguments and cookies that a key is computed from, and the variables in between.

use crate::config::{ParameterKind, VariableGraph, parse_single_variable};
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::value::ComplexValue;

/// An `$arg_NAME` or a `$cookie_NAME`.
pub struct ParameterVariable {
    pub kind: ParameterKind,
    pub name: String,
    pub index: usize,
}

/// A variable that is computed from a [`ParameterVariable`].
pub struct DerivedVariable {
    pub index: usize,
    /// The values of its `set` directives, those that read a parameter first. Empty for a `map`.
    pub assignments: Vec<ComplexValue>,
}

pub struct KeyInputs {
    pub parameters: Vec<ParameterVariable>,
    /// Each comes after the variables that it reads.
    pub derived: Vec<DerivedVariable>,
    /// The key is nothing but its one parameter.
    pub is_single_parameter: bool,
}

impl KeyInputs {
    /// `None` if `key` reads no argument and no cookie.
    pub fn resolve(
        parser: &Parser,
        graph: &VariableGraph,
        key: &str,
    ) -> Result<Option<Self>, ConfigFailure> {
        // A `map`, a `set` or an `origin_limit_key` may define a variable with such a name.
        let parse_parameter = |variable: &str| {
            let (kind, name) = ParameterKind::parse_variable(variable)?;
            (!parser.has_variable(variable)).then(|| (kind, name.to_owned()))
        };
        let reads_parameter = |text: &str| {
            (graph.find_dependencies(text).iter()).any(|name| parse_parameter(name).is_some())
        };
        let (mut parameters, mut derived) = (Vec::new(), Vec::new());
        for variable in graph.find_dependencies(key) {
            if let Some((kind, name)) = parse_parameter(&variable) {
                let index = parser.get_variable_index(&variable)?;
                parameters.push(ParameterVariable { kind, name, index });
            } else if graph.is_defined(&variable) && reads_parameter(&format!("${variable}")) {
                let mut texts = graph.get_assignments(&variable).to_vec();
                texts.sort_by_cached_key(|text| (!reads_parameter(text), text.clone()));
                texts.dedup();
                let assignments = texts.iter().map(|text| parser.compile_value(text));
                derived.push(DerivedVariable {
                    index: parser.get_variable_index(&variable)?,
                    assignments: assignments.collect::<Result<_, _>>()?,
                });
            }
        }
        Ok((!parameters.is_empty()).then(|| Self {
            is_single_parameter: derived.is_empty() && parse_single_variable(key).is_some(),
            parameters,
            derived,
        }))
    }
}
