//! Parses a directive's `name=value` parameters and flags.

use std::ops::RangeInclusive;

use super::ConfigError;
use super::values::{self, DisplayDuration, Rate};
use crate::limiter::Millis;

/// The arguments of a directive that have not been consumed yet.
pub struct Params<'a> {
    arguments: Vec<&'a str>,
    known_names: Vec<&'static str>,
}

impl<'a> Params<'a> {
    pub fn new(arguments: &[&'a str]) -> Self {
        Self {
            arguments: arguments.to_vec(),
            known_names: Vec::new(),
        }
    }

    /// Removes and returns the parameter `name`, which ends in `=` unless it is a flag.
    pub fn take_param(&mut self, name: &'static str) -> Result<Option<Param<'a>>, ConfigError> {
        self.known_names.push(name);
        let matches_name = |word: &mut &str| {
            if name.ends_with('=') {
                word.starts_with(name)
            } else {
                *word == name
            }
        };
        let mut matches = self.arguments.extract_if(.., matches_name);
        match (matches.next(), matches.next()) {
            (_, Some(duplicate)) => Err(ConfigError::Duplicate(duplicate.to_owned())),
            (first, None) => Ok(first.map(|word| Param {
                argument: word,
                value: &word[name.len()..],
            })),
        }
    }

    /// Fails if an unconsumed argument remains.
    pub fn check_consumed(self) -> Result<(), ConfigError> {
        match self.arguments.first() {
            None => Ok(()),
            Some(&word) => Err(ConfigError::UnknownParameter {
                word: word.to_owned(),
                known: self.known_names.join(", "),
            }),
        }
    }
}

/// One argument: its full text, which error messages quote, and its value.
#[derive(Clone, Copy, Debug)]
pub struct Param<'a> {
    pub argument: &'a str,
    pub value: &'a str,
}

impl<'a> Param<'a> {
    /// Wraps a positional argument, whose value is its full text.
    pub fn positional(word: &'a str) -> Self {
        Self {
            argument: word,
            value: word,
        }
    }

    pub fn create_invalid_value_error(self, expected: impl std::fmt::Display) -> ConfigError {
        ConfigError::invalid_value(self.argument, expected)
    }

    /// Returns the value, or an error that names `expected` if the value is empty.
    pub fn require_non_empty(self, expected: &str) -> Result<&'a str, ConfigError> {
        Some(self.value)
            .filter(|value| !value.is_empty())
            .ok_or_else(|| self.create_invalid_value_error(expected))
    }

    /// Returns the error for this parameter being given without `required`.
    pub fn create_missing_dependency_error(self, required: &str) -> ConfigError {
        ConfigError::conflict(
            format_args!("\"{}\" needs {required}", self.argument),
            "add that, or remove this",
        )
    }

    pub fn has_variable(self) -> bool {
        self.value.contains('$')
    }

    pub fn parse_u32(self, range: RangeInclusive<u32>) -> Result<u32, ConfigError> {
        let range = (*range.start()).into()..=(*range.end()).into();
        self.parse_u64(range).map(|number| number as u32)
    }

    pub fn parse_u64(self, range: RangeInclusive<u64>) -> Result<u64, ConfigError> {
        values::parse_unsigned(self.value.as_bytes())
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                self.create_invalid_value_error(format_args!(
                    "a whole number from {} to {}",
                    range.start(),
                    range.end()
                ))
            })
    }

    pub fn parse_decimal(self, range: RangeInclusive<f64>) -> Result<f64, ConfigError> {
        self.value
            .parse()
            .ok()
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                self.create_invalid_value_error(format_args!(
                    "a number from {} to {}",
                    range.start(),
                    range.end()
                ))
            })
    }

    pub fn parse_duration(self, range: RangeInclusive<Millis>) -> Result<Millis, ConfigError> {
        values::parse_duration(self.value)
            .filter(|time| range.contains(time))
            .ok_or_else(|| {
                let (min_duration, max_duration) = (
                    DisplayDuration(*range.start()),
                    DisplayDuration(*range.end()),
                );
                self.create_invalid_value_error(format_args!(
                    "a time from {min_duration} to {max_duration}"
                ))
            })
    }

    pub fn parse_rate(self) -> Result<Rate, ConfigError> {
        self.value
            .parse()
            .map_err(|_| self.create_invalid_value_error(Rate::EXPECTED_FORMAT))
    }

    /// Returns the value that `choices` maps this parameter to, ignoring ASCII case.
    pub fn parse_choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let choice = choices
            .iter()
            .find(|(name, _)| self.value.eq_ignore_ascii_case(name));
        choice.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.create_invalid_value_error(format_args!("one of {}", names.join(", ")))
        })
    }
}
