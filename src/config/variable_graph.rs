//! Which variables a key is computed from, through `map`, `set` and similar directives.

use std::collections::{HashMap, HashSet};

use super::iter_variable_names;

#[derive(Default)]
struct VariableDefinition {
    inputs: Vec<String>,
    /// The value of each `set` of the variable. A variable without any is computed on demand.
    assignments: Vec<String>,
}

/// Names are in lower case, without the `$`.
#[derive(Default)]
pub struct VariableGraph(HashMap<String, VariableDefinition>);

impl VariableGraph {
    /// For `map source $variable { block }`. `target` is `$variable`.
    pub fn add_map(&mut self, target: &str, source: &str, block: &str) {
        let strip_comment = |line| {
            let words = str::split_whitespace(line);
            words.take_while(|word| !word.starts_with('#'))
        };
        let texts = [source]
            .into_iter()
            .chain(block.lines().flat_map(strip_comment));
        self.define(target)
            .inputs
            .extend(texts.flat_map(iter_variable_names));
    }

    /// For `set $variable value`. `target` is `$variable`.
    pub fn add_assignment(&mut self, target: &str, value: &str) {
        let definition = self.define(target);
        definition.inputs.extend(iter_variable_names(value));
        definition.assignments.push(value.to_owned());
    }

    fn define(&mut self, target: &str) -> &mut VariableDefinition {
        let name = target.trim_start_matches('$').to_ascii_lowercase();
        self.0.entry(name).or_default()
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get_assignments(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], |entry| &entry.assignments)
    }

    /// Every variable that `text` reads, directly or not. Each comes after its own inputs.
    pub fn find_dependencies(&self, text: &str) -> Vec<String> {
        let (mut visited, mut ordered) = (HashSet::new(), Vec::new());
        for name in iter_variable_names(text) {
            self.visit(&name, &mut visited, &mut ordered);
        }
        ordered
    }

    /// Returns `sources`, and every variable that reads one of them, directly or not.
    pub fn find_dependents(&self, sources: &[&str]) -> HashSet<String> {
        let reads_source = |name: &&str| {
            let dependencies = self.find_dependencies(&format!("${name}"));
            (dependencies.iter()).any(|dependency| sources.contains(&dependency.as_str()))
        };
        let names = (self.0.keys().map(String::as_str)).chain(sources.iter().copied());
        names.filter(reads_source).map(str::to_owned).collect()
    }

    fn visit(&self, name: &str, visited: &mut HashSet<String>, ordered: &mut Vec<String>) {
        if visited.insert(name.to_owned()) {
            for input in self.0.get(name).iter().flat_map(|entry| &entry.inputs) {
                self.visit(input, visited, ordered);
            }
            ordered.push(name.to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_inputs_first_and_survives_cycles() {
        let mut graph = VariableGraph::default();
        graph.add_map("$Tenant", "$arg_key", "~^a$ $host; # $request_body\n}");
        graph.add_assignment("$key", "$key:${tenant}");
        assert_eq!(
            graph.find_dependencies("v1:$key"),
            ["arg_key", "host", "tenant", "key"]
        );
    }
}
