//! Passes the fleet's node count to the new binary in a binary upgrade.
//!
//! The count is in a file that the new binary inherits. The environment only names its descriptor,
//! because the master runs as root and must pass nothing to `execve` that a worker can write.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nginx_sys::*;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use siphasher::sip::SipHasher13;

use crate::config::RedisSpec;
use crate::fleet::Membership;
use crate::nginx::sys::parser::{ConfigFailure, Parser};

thread_local! {
    /// Before nginx 1.25.2 a worker's environment points at its entries until the process exits.
    static ENVIRONMENT_ENTRIES: RefCell<BTreeSet<&'static str>> = const { RefCell::new(BTreeSet::new()) };
}

fn format_variable_name(spec: &RedisSpec) -> String {
    let digest = SipHasher13::new().hash(format!("{} {}", spec.name, spec.prefix).as_bytes());
    format!("ORIGIN_LIMIT_MEMBERSHIP_{:012X}", digest >> 16)
}

/// Keeps the membership's file open across `execve`, and exports its descriptor.
pub fn export_membership(
    parser: &Parser,
    spec: &RedisSpec,
    membership: &Membership,
) -> Result<(), ConfigFailure> {
    let (name, file) = (format_variable_name(spec), membership.file());
    fcntl(file, FcntlArg::F_SETFD(FdFlag::empty()))
        .map_err(|error| parser.source_location().attach_to_error(error))?;
    let text = format!("{name}={}\0", file.as_raw_fd());
    let text = ENVIRONMENT_ENTRIES.with_borrow_mut(|entries| {
        let text = entries.get(&*text).copied().unwrap_or_else(|| text.leak());
        entries.insert(text);
        text
    });
    // SAFETY: the core module's configuration exists before any block is parsed, and `env` is
    // an array of strings, each as long as its name. nginx only reads them.
    unsafe {
        let core = (*parser.cycle().conf_ctx.add(ngx_core_module.index)).cast::<ngx_core_conf_t>();
        let entry = ngx_array_push(&raw mut (*core).env).cast::<ngx_str_t>();
        *entry.as_mut().ok_or(ConfigFailure::AlreadyLogged)? = ngx_str_t {
            len: name.len(),
            data: text.as_ptr().cast_mut(),
        };
    }
    Ok(())
}

/// Imports the membership that the previous binary exported, if any.
pub fn inherit_membership(spec: &RedisSpec, membership: &Membership) {
    let name = format_variable_name(spec);
    let descriptor = std::env::var(&name)
        .ok()
        .and_then(|text| text.parse::<RawFd>().ok());
    // SAFETY: nginx sets `ngx_inherited` before it reads a configuration, and the master has one
    // thread. In an upgrade the descriptor is open and nothing else here uses it. The variable is
    // removed, so that a reload does not mistake a reused descriptor for the file.
    unsafe {
        if let Some(descriptor @ 0..) = descriptor.filter(|_| ngx_inherited != 0) {
            std::env::remove_var(name);
            if membership.inherit(BorrowedFd::borrow_raw(descriptor)) {
                nix::libc::close(descriptor);
            }
        }
    }
}
