//! `origin_limit_key`, and what a zone's key is made of.

use std::net::IpAddr;

use ureq::http::HeaderName;

use super::{ConfigError, Param, Params, PrefixLengths};

/// The prefix of the address key of a request without a credential. No credential starts with it.
pub const ADDRESS_KEY_PREFIX: &[u8] = b" ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    Argument,
    Cookie,
}

impl ParameterKind {
    fn variable_prefix(self) -> &'static str {
        match self {
            Self::Argument => "arg_",
            Self::Cookie => "cookie_",
        }
    }

    /// Splits `arg_NAME` or `cookie_NAME`.
    pub fn parse_variable(variable: &str) -> Option<(Self, &str)> {
        [Self::Argument, Self::Cookie].into_iter().find_map(|kind| {
            let name = variable.strip_prefix(kind.variable_prefix())?;
            (!name.is_empty()).then_some((kind, name))
        })
    }
}

/// Which variants of a decoded credential are one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Normalization {
    /// A space equals `+`.
    pub is_url_encoded: bool,
    pub ignores_case: bool,
}

impl Normalization {
    pub const URL_ENCODED: Self = Self {
        is_url_encoded: true,
        ignores_case: false,
    };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    /// In the form of a variable: in lower case, with `_` for `-`.
    Header(String),
    Bearer,
    Basic,
    /// `query=NAME` or `cookie=NAME`.
    Parameter(ParameterKind, String),
    /// `field=PATH`, in lower case.
    Field(String),
    Address,
}

type SourceParser = fn(Param) -> Result<KeySource, ConfigError>;

/// Each source's parameter, and its parser.
const SOURCES: [(&str, SourceParser); 7] = [
    ("header=", parse_header),
    ("bearer", |_| Ok(KeySource::Bearer)),
    ("basic", |_| Ok(KeySource::Basic)),
    ("query=", |param| {
        parse_parameter(ParameterKind::Argument, param)
    }),
    ("cookie=", |param| {
        parse_parameter(ParameterKind::Cookie, param)
    }),
    ("field=", parse_field),
    ("address", |_| Ok(KeySource::Address)),
];

fn parse_header(param: Param) -> Result<KeySource, ConfigError> {
    match param.value.parse::<HeaderName>() {
        Ok(name) => Ok(KeySource::Header(name.as_str().replace('-', "_"))),
        Err(_) => Err(param.create_invalid_value_error("the name of a header, such as X-Api-Key")),
    }
}

fn is_parameter_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"$%&;=#\"".contains(&byte);
    !name.is_empty() && name.bytes().all(is_allowed)
}

fn parse_parameter(kind: ParameterKind, param: Param) -> Result<KeySource, ConfigError> {
    match is_parameter_name(param.value) {
        true => Ok(KeySource::Parameter(kind, param.value.to_ascii_lowercase())),
        false => Err(param.create_invalid_value_error(
            "a name without variables or percent-encoding, such as api_key",
        )),
    }
}

fn parse_field(param: Param) -> Result<KeySource, ConfigError> {
    match param.value.split('.').all(is_parameter_name) && !param.value.contains(['[', ']']) {
        true => Ok(KeySource::Field(param.value.to_ascii_lowercase())),
        false => Err(param.create_invalid_value_error(
            "a name such as email, or names joined by dots, such as user.name",
        )),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpec {
    /// Without the `$`, in lower case.
    pub variable: String,
    pub source: KeySource,
    pub prefixes: PrefixLengths,
    pub normalization: Normalization,
}

impl KeySpec {
    pub fn parse(words: &[&str]) -> Result<Self, ConfigError> {
        let (&variable, words) = words.split_first().unwrap_or((&"", words));
        let variable = parse_single_variable(variable).ok_or_else(|| {
            ConfigError::invalid_value(variable, "a new variable, such as $client")
        })?;
        let mut params = Params::new(words);
        let mut sources = Vec::new();
        for (name, parse_source) in SOURCES {
            sources.extend(params.take_param(name)?.map(parse_source).transpose()?);
        }
        let ignores_case = params.take_param("ignore_case")?.is_some();
        let (ipv4, ipv6) = (params.take_param("ipv4=")?, params.take_param("ipv6=")?);
        params.check_consumed()?;

        let Ok([source]) = <[KeySource; 1]>::try_from(sources) else {
            return Err(ConfigError::conflict(
                format_args!("${variable} needs exactly one source"),
                "give header=NAME, bearer, basic, query=NAME, cookie=NAME, field=PATH or address",
            ));
        };
        if ignores_case && source == KeySource::Address {
            return Err(ConfigError::conflict(
                "ignore_case does not apply to address",
                "remove it",
            ));
        }
        let normalization = Normalization {
            is_url_encoded: matches!(source, KeySource::Parameter(..) | KeySource::Field(_)),
            ignores_case,
        };
        let parse_length = |param: Option<Param>, max_bits: u32, default: u8| {
            param.map_or(Ok(default), |param| {
                param.parse_u32(0..=max_bits).map(|bits| bits as u8)
            })
        };
        let prefixes = PrefixLengths {
            ipv4: parse_length(ipv4, 32, PrefixLengths::DEFAULT.ipv4)?,
            ipv6: parse_length(ipv6, 128, PrefixLengths::DEFAULT.ipv6)?,
        };
        Ok(Self {
            variable,
            source,
            prefixes,
            normalization,
        })
    }

    /// The variable of the header that holds the credential, without the `$`.
    pub fn header_variable(&self) -> Option<String> {
        match &self.source {
            KeySource::Header(name) => Some(format!("http_{name}")),
            KeySource::Bearer | KeySource::Basic => Some("http_authorization".to_owned()),
            KeySource::Parameter(..) | KeySource::Field(_) | KeySource::Address => None,
        }
    }

    /// The variable that caches the value of `field=`.
    pub fn field_variable(&self) -> Option<String> {
        matches!(self.source, KeySource::Field(_))
            .then(|| Self::format_field_variable(&self.variable))
    }

    /// The name has spaces, so that no configuration can refer to it.
    pub fn format_field_variable(key_variable: &str) -> String {
        format!("origin_limit field {key_variable}")
    }

    /// The identifier of a zone's stored counts. It is that of the plain variable with the same keys,
    /// so a zone that changes from `$http_x_api_key` to `header=X-Api-Key` keeps its counts.
    pub fn storage_identity(&self) -> String {
        match (&self.source, self.prefixes) {
            (KeySource::Header(name), _) => format!("$http_{name}"),
            (KeySource::Bearer, _) => "bearer".to_owned(),
            (KeySource::Basic, _) => "$remote_user".to_owned(),
            (KeySource::Parameter(kind, name), _) => format!("${}{name}", kind.variable_prefix()),
            (KeySource::Field(path), _) => format!("field {path}"),
            (KeySource::Address, PrefixLengths::DEFAULT) => "$origin_limit_addr".to_owned(),
            (KeySource::Address, PrefixLengths { ipv4, ipv6 }) => {
                format!("address /{ipv4} /{ipv6}")
            }
        }
    }

    pub fn format(&self) -> KeyFormat {
        match self.source {
            KeySource::Address => KeyFormat::Network(self.prefixes),
            _ => KeyFormat::Credential(self.prefixes, self.normalization),
        }
    }
}

/// The encoding of a zone's keys, into which the API converts a key that an operator types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    Text,
    /// As `$http_authorization`.
    Authorization,
    /// As `$arg_NAME`.
    Argument,
    /// As `$remote_addr`.
    Address,
    /// As `$binary_remote_addr`.
    BinaryAddress,
    /// As `$origin_limit_addr`.
    Network(PrefixLengths),
    /// A credential, or [`ADDRESS_KEY_PREFIX`] and a network.
    Credential(PrefixLengths, Normalization),
}

impl KeyFormat {
    /// For a key that no `origin_limit_key` defines.
    pub fn from_key_expression(key: &str) -> Self {
        match parse_single_variable(key).as_deref() {
            Some("origin_limit_addr") => Self::Network(PrefixLengths::DEFAULT),
            Some("http_authorization") => Self::Authorization,
            Some("remote_addr") => Self::Address,
            Some("binary_remote_addr") => Self::BinaryAddress,
            name => match name.and_then(ParameterKind::parse_variable) {
                Some((ParameterKind::Argument, _)) => Self::Argument,
                Some((ParameterKind::Cookie, _)) => {
                    Self::Credential(PrefixLengths::DEFAULT, Normalization::URL_ENCODED)
                }
                None => Self::Text,
            },
        }
    }

    /// The address or network that a key is, as text. `None` for any other key, which may be a secret.
    pub fn extract_address(self, key: &[u8]) -> Option<String> {
        let text = match self {
            Self::Text | Self::Authorization | Self::Argument => return None,
            Self::BinaryAddress => {
                let ipv4 = <[u8; 4]>::try_from(key).map(IpAddr::from);
                let address = ipv4.or_else(|_| <[u8; 16]>::try_from(key).map(IpAddr::from));
                return Some(address.ok()?.to_string());
            }
            Self::Address | Self::Network(_) => key,
            Self::Credential(..) => key.strip_prefix(ADDRESS_KEY_PREFIX)?,
        };
        // Lua can give a zone any key.
        let text = str::from_utf8(text).ok()?;
        let (address, length) = text.split_once('/').unwrap_or((text, "0"));
        (address.parse::<IpAddr>().is_ok() && length.parse::<u8>().is_ok()).then(|| text.to_owned())
    }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The names of the variables in a directive's text, in lower case.
pub fn iter_variable_names(text: &str) -> impl Iterator<Item = String> {
    let names = text.split('$').skip(1).filter_map(|rest| {
        let rest = rest.strip_prefix('{').unwrap_or(rest);
        rest.split(|character| !is_name_character(character)).next()
    });
    let is_capture = |name: &&str| name.starts_with(|first: char| first.is_ascii_digit());
    (names.filter(move |name| !name.is_empty() && !is_capture(name))).map(str::to_ascii_lowercase)
}

/// The name of the variable that is all of the text.
pub fn parse_single_variable(text: &str) -> Option<String> {
    let name = iter_variable_names(text).next()?;
    let forms = [format!("${name}"), format!("${{{name}}}")];
    (forms.iter().any(|whole| whole.eq_ignore_ascii_case(text))).then_some(name)
}

/// Whether nginx gives a variable its value only after limits are decided. At a gate, the cache
/// and the upstream's name are known.
pub fn is_set_after_limits(variable: &str, is_in_upstream: bool) -> bool {
    const NAMES: [&str; 5] = [
        "status",
        "bytes_sent",
        "body_bytes_sent",
        "request_completion",
        "gzip_ratio",
    ];
    const PREFIXES: [&str; 3] = ["upstream_", "sent_http_", "sent_trailer_"];
    if variable.starts_with("upstream_cache_") || ["proxy_host", "proxy_port"].contains(&variable) {
        return !is_in_upstream;
    }
    NAMES.contains(&variable) || PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}
