//! The addresses, credentials and TLS settings of a Redis deployment.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use super::address::Address;
use super::files::PasswordFile;
use super::tls::Tls;
use crate::config::{ConfigError, RedisSpec, Topology};

/// An `origin_limit_redis` with its files loaded. It is not `Debug`, because it contains passwords.
#[derive(Clone)]
pub struct Endpoint {
    /// The addresses of the single server, the cluster's seed nodes, or the sentinels.
    pub(super) addresses: Vec<Address>,
    pub(super) topology: Topology,
    pub(super) user: Option<String>,
    url_password: Option<String>,
    password_file: Option<Arc<PasswordFile>>,
    sentinel_user: Option<String>,
    sentinel_password_file: Option<Arc<PasswordFile>>,
    pub(super) database: i64,
    pub(super) tls: Option<Tls>,
    pub(super) timeout: Duration,
}

impl Endpoint {
    /// Resolves relative paths against `base_directory`. Errors omit the URLs, which may contain
    /// passwords.
    pub fn new(spec: &RedisSpec, base_directory: &Path) -> Result<Self, ConfigError> {
        let (addresses, servers): (Vec<_>, Vec<_>) = (1..)
            .zip(&spec.urls)
            .map(|(url_number, url)| parse_url(url_number, url))
            .collect::<Result<_, _>>()?;
        let first_settings = servers[0].redis_settings();
        let has_other_credentials = |server: &ConnectionInfo| {
            let settings = server.redis_settings();
            settings.username() != first_settings.username()
                || (settings.password() != first_settings.password()
                    && spec.password_file.is_none())
        };
        if spec.topology == Topology::Cluster && servers.iter().any(has_other_credentials) {
            return Err(ConfigError::conflict(
                "the nodes of a cluster have different users or passwords",
                "check the URLs",
            ));
        }
        let open_password_file = |parameter, path: &Option<PathBuf>| {
            let open = |path| PasswordFile::open(parameter, base_directory, path).map(Arc::new);
            path.as_deref().map(open).transpose()
        };
        if spec.sentinel_user.is_some()
            && spec.sentinel_password_file.is_none()
            && first_settings.password().is_none()
        {
            return Err(ConfigError::conflict(
                "sentinel_user= has no password",
                "add sentinel_password_file=PATH",
            ));
        }
        let uses_tls = spec.urls[0].starts_with("rediss://");
        Ok(Self {
            topology: spec.topology.clone(),
            user: first_settings.username().map(str::to_owned),
            url_password: first_settings.password().map(str::to_owned),
            password_file: open_password_file("password_file", &spec.password_file)?,
            sentinel_user: spec.sentinel_user.clone(),
            sentinel_password_file: open_password_file(
                "sentinel_password_file",
                &spec.sentinel_password_file,
            )?,
            database: first_settings.db(),
            tls: uses_tls
                .then(|| Tls::new(spec, base_directory, &addresses))
                .transpose()?,
            timeout: Duration::from_millis(spec.timeout_ms),
            addresses,
        })
    }

    /// The time without a reply after which a connection is replaced: `timeout=`, but at least 1 s.
    pub(super) fn idle_timeout(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }

    /// Returns the password of the data nodes. May block on `password_file=`.
    pub(super) fn read_password(&self) -> Option<String> {
        self.read_password_from(self.password_file.as_deref())
    }

    /// Returns the password of the sentinels. May block on `sentinel_password_file=`.
    pub(super) fn read_sentinel_password(&self) -> Option<String> {
        self.read_password_from(self.sentinel_password_file.as_deref())
    }

    /// Returns the users to try on a sentinel, in order. `None` is the default user.
    pub(super) fn list_sentinel_users(&self) -> Vec<Option<&str>> {
        match (self.sentinel_user.as_deref(), self.user.as_deref()) {
            (Some(sentinel_user), _) => vec![Some(sentinel_user)],
            (None, Some(url_user)) => vec![Some(url_user), None],
            (None, None) => vec![None],
        }
    }

    fn read_password_from(&self, file: Option<&PasswordFile>) -> Option<String> {
        file.map(PasswordFile::read)
            .or_else(|| self.url_password.clone())
    }
}

fn parse_url(url_number: usize, url: &str) -> Result<(Address, ConnectionInfo), ConfigError> {
    let parse = || {
        // `Tls` is configured separately, so parse the URL as `redis://`. Fragments are rejected:
        // the only one, `#insecure`, would disable verification.
        let server = match url.strip_prefix("rediss://") {
            Some(rest) if rest.contains('#') => return None,
            Some(rest) => format!("redis://{rest}").into_connection_info(),
            None => url.into_connection_info(),
        };
        let server = server.ok()?;
        let address = match server.addr().clone() {
            ConnectionAddr::Tcp(host, port) => Address::Tcp { host, port },
            ConnectionAddr::Unix(path) => Address::Unix(path),
            _ => return None,
        };
        Some((address, server))
    };
    parse().ok_or_else(|| {
        ConfigError::conflict(
            format_args!("URL number {url_number} is invalid"),
            "use redis://[USER:PASSWORD@]HOST[:PORT][/DB], the same with rediss://, or unix:///PATH",
        )
    })
}
