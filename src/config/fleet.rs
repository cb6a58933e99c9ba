//! Parses the `origin_limit_redis` directive.

use std::path::PathBuf;

use super::{ConfigError, Param, Params};
use crate::limiter::{MINUTE, Millis};

const DEFAULT_TIMEOUT: Millis = 45;
const MAX_NODES: u32 = 100_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Single,
    Cluster,
    /// The master name in the sentinels' configuration.
    Sentinel(String),
}

/// A parsed `origin_limit_redis`. The URLs may contain passwords, so it is not `Debug` and errors
/// omit them.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisSpec {
    pub name: String,
    pub urls: Vec<String>,
    pub topology: Topology,
    pub timeout_ms: Millis,
    pub prefix: String,
    pub password_file: Option<PathBuf>,
    pub sentinel_user: Option<String>,
    pub sentinel_password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// `cert_file=` and `key_file=`.
    pub client_files: Option<(PathBuf, PathBuf)>,
    /// `nodes=`: the node count that a node assumes until it first reaches Redis.
    pub nodes: Option<u32>,
}

impl RedisSpec {
    pub const DEFAULT_PREFIX: &str = "origin_limit";

    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let fail_with = |problem: &str, remedy: &str| Err(ConfigError::conflict(problem, remedy));
        let is_url = |word: &&str| {
            let name_part = word.split('=').next().unwrap_or_default();
            name_part.contains([':', '@', '/'])
        };
        let Some((&name, arguments)) = arguments.split_first().filter(|(name, _)| !is_url(name))
        else {
            return fail_with(
                "the name is missing",
                "put it first, as in \"main redis://127.0.0.1:6379\"",
            );
        };
        if arguments.iter().any(|word| word.starts_with("password=")) {
            return fail_with(
                "there is no password=",
                "use password_file=PATH, or put the password in the URL",
            );
        }
        if arguments
            .iter()
            .any(|word| word.starts_with("sentinel_password="))
        {
            return fail_with(
                "there is no sentinel_password=",
                "use sentinel_password_file=PATH",
            );
        }
        let (urls, arguments): (Vec<&str>, Vec<&str>) = arguments.iter().copied().partition(is_url);
        let mut params = Params::new(&arguments);
        let cluster = params.take_param("cluster")?;
        let sentinel = params.take_param("sentinel=")?;
        let timeout = params.take_param("timeout=")?;
        let prefix = params.take_param("prefix=")?;
        let nodes = params.take_param("nodes=")?;
        let password_file = params.take_param("password_file=")?;
        let sentinel_user = params.take_param("sentinel_user=")?;
        let sentinel_password_file = params.take_param("sentinel_password_file=")?;
        let ca_file = params.take_param("ca_file=")?;
        let cert_file = params.take_param("cert_file=")?;
        let key_file = params.take_param("key_file=")?;
        params.check_consumed()?;

        let topology = match (cluster, sentinel) {
            (Some(_), Some(_)) => {
                return fail_with("both cluster and sentinel= are given", "keep one");
            }
            (Some(_), None) => Topology::Cluster,
            (None, Some(master)) => Topology::Sentinel(
                master
                    .require_non_empty("the name of the primary")?
                    .to_owned(),
            ),
            (None, None) => Topology::Single,
        };
        if let Some(param) = sentinel_user.or(sentinel_password_file)
            && sentinel.is_none()
        {
            return fail_with(
                &format!("\"{}\" is given without sentinels", param.argument),
                "add sentinel=MASTER",
            );
        }
        let all_urls_start_with = |scheme: &str| urls.iter().all(|url| url.starts_with(scheme));
        if urls.is_empty()
            || !["redis://", "rediss://", "unix://"]
                .into_iter()
                .any(all_urls_start_with)
        {
            return fail_with(
                "the URLs are missing, mixed or of an unknown scheme",
                "start them all with redis://, rediss:// or unix://",
            );
        }
        if topology == Topology::Single && urls.len() > 1 {
            return fail_with(
                "there are several URLs",
                "add cluster or sentinel=MASTER, or keep one",
            );
        }
        if topology != Topology::Single && all_urls_start_with("unix://") {
            return fail_with(
                "a cluster or a sentinel cannot be at a unix:// URL",
                "use redis:// or rediss://",
            );
        }
        if let Some(file) = ca_file.or(cert_file).or(key_file)
            && !all_urls_start_with("rediss://")
        {
            return fail_with(
                &format!(
                    "\"{}\" is given for a connection without TLS",
                    file.argument
                ),
                "use rediss://",
            );
        }
        if cert_file.is_some() != key_file.is_some() {
            return fail_with(
                "only one of cert_file= and key_file= is given",
                "give both; they may name the same file",
            );
        }
        let is_valid_prefix = |prefix: &Param| {
            prefix
                .value
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"{}".contains(&byte))
        };
        if let Some(prefix) =
            prefix.filter(|prefix| prefix.value.is_empty() || !is_valid_prefix(prefix))
        {
            return Err(
                prefix.create_invalid_value_error("printable ASCII characters other than braces")
            );
        }
        let parse_path = |param: Option<Param>| {
            param
                .map(|param| {
                    param
                        .require_non_empty("the path of a file")
                        .map(PathBuf::from)
                })
                .transpose()
        };
        Ok(Self {
            name: name.to_owned(),
            urls: urls.into_iter().map(str::to_owned).collect(),
            topology,
            timeout_ms: timeout.map_or(Ok(DEFAULT_TIMEOUT), |timeout| {
                timeout.parse_duration(1..=MINUTE)
            })?,
            prefix: prefix
                .map_or(Self::DEFAULT_PREFIX, |prefix| prefix.value)
                .to_owned(),
            password_file: parse_path(password_file)?,
            sentinel_user: sentinel_user
                .map(|user| user.require_non_empty("a user name").map(str::to_owned))
                .transpose()?,
            sentinel_password_file: parse_path(sentinel_password_file)?,
            ca_file: parse_path(ca_file)?,
            client_files: parse_path(cert_file)?.zip(parse_path(key_file)?),
            nodes: nodes
                .map(|nodes| nodes.parse_u32(1..=MAX_NODES))
                .transpose()?,
        })
    }
}
