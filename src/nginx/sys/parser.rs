//! A handle to nginx's configuration parser, and errors with source locations.

use std::ffi::{OsStr, c_char, c_void};
use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nginx_sys::*;

use super::accessors::ol_is_location;
use super::accessors::{STREAM_MODULE_TYPE, ol_stream_get_variable_names};
use super::log::{Log, catch_panic};
use super::pool;
use super::process::module_index;
use super::request::to_ngx_str;
use super::value::ComplexValue;
use crate::config::ConfigError;

/// nginx's `NGX_CONF_ERROR`.
const CONF_ERROR: *mut c_char = std::ptr::without_provenance_mut(usize::MAX);

/// A configuration file path and a line number, as `path:line`.
#[derive(Clone, Default)]
pub struct SourceLocation(String);

impl SourceLocation {
    /// Attaches this location to `error`, for errors detected after the directive was parsed.
    pub fn attach_to_error(&self, error: impl Display) -> ConfigFailure {
        ConfigFailure::WithLocation(format!("{error}{self}"))
    }
}

impl Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, " in {}", self.0)
    }
}

/// The error that rejects a configuration.
pub enum ConfigFailure {
    /// An error in the directive being parsed.
    InCurrentDirective(ConfigError),
    /// A message that already includes its source location.
    WithLocation(String),
    /// nginx has already logged the error.
    AlreadyLogged,
}

impl From<ConfigError> for ConfigFailure {
    fn from(error: ConfigError) -> Self {
        Self::InCurrentDirective(error)
    }
}

/// The parser, inside the `http` or the `stream` block. A method that is specific to `http` panics
/// in `stream`.
pub struct Parser(*mut ngx_conf_t);

impl Parser {
    /// Runs a configuration callback, and logs its failure as `[emerg]`.
    ///
    /// # Safety
    ///
    /// `cf` is the argument that nginx passed to a callback of this module.
    pub unsafe fn run_callback(
        cf: *mut ngx_conf_t,
        callback: impl FnOnce(&Self) -> Result<(), ConfigFailure>,
    ) -> *mut c_char {
        let parser = Self(cf);
        let message = match catch_panic(Err(ConfigFailure::AlreadyLogged), || callback(&parser)) {
            Ok(()) => return std::ptr::null_mut(),
            Err(ConfigFailure::InCurrentDirective(error)) => {
                format!("{error}{}", parser.source_location())
            }
            Err(ConfigFailure::WithLocation(message)) => message,
            Err(ConfigFailure::AlreadyLogged) => return CONF_ERROR,
        };
        parser.log().write(NGX_LOG_EMERG, format_args!("{message}"));
        CONF_ERROR
    }

    pub(super) fn as_ptr(&self) -> *mut ngx_conf_t {
        self.0
    }

    pub fn is_in_stream(&self) -> bool {
        // SAFETY: the parser is live.
        unsafe { (*self.0).module_type == STREAM_MODULE_TYPE }
    }

    pub fn log(&self) -> Log {
        // SAFETY: the parser has a log.
        unsafe { Log::from_raw((*self.0).log) }
    }

    pub fn cycle(&self) -> &ngx_cycle_t {
        // SAFETY: the parser belongs to the cycle that it configures.
        unsafe { &*(*self.0).cycle }
    }

    pub fn source_location(&self) -> SourceLocation {
        // SAFETY: a block is always read from a file.
        let file = unsafe { &*(*self.0).conf_file };
        SourceLocation(format!("{}:{}", file.file.name, file.line))
    }

    /// Returns the current directive's name and arguments.
    pub fn raw_arguments(&self) -> &[ngx_str_t] {
        // SAFETY: `args` is an array of strings.
        unsafe { (*(*self.0).args).as_slice() }
    }

    /// Whether the current directive is in a block of `block_type`, such as `NGX_HTTP_LOC_CONF`.
    pub fn is_in_block(&self, block_type: u32) -> bool {
        // SAFETY: the parser is live.
        unsafe { (*self.0).cmd_type == block_type as ngx_uint_t }
    }

    /// Whether the current block is a `location`, as opposed to `server`, `if` or `limit_except`.
    pub fn is_in_location(&self) -> bool {
        // SAFETY: the pointer is the current block's core configuration.
        !self.is_in_stream() && unsafe { ol_is_location(self.core_location_conf()) }
    }

    /// Whether the current block's `root` differs from nginx's default. The block must be merged.
    pub fn has_custom_root(&self) -> bool {
        // SAFETY: the pointer is the current block's core configuration.
        let root = to_path(unsafe { &(*self.core_location_conf()).root });
        root != to_path(&self.cycle().prefix).join("html")
    }

    pub fn compile_value(&self, text: impl AsRef<[u8]>) -> Result<ComplexValue, ConfigFailure> {
        // SAFETY: the parser is live and inside `http` or `stream`.
        unsafe { ComplexValue::compile(self.0, text.as_ref()) }.ok_or(ConfigFailure::AlreadyLogged)
    }

    /// Moves `value` to the heap, to be dropped with the configuration's pool.
    pub fn store_in_pool<T>(&self, value: T) -> Option<*mut T> {
        // SAFETY: the pool is the configuration's.
        unsafe { pool::store_in_pool((*self.0).pool, value) }
    }

    /// Returns this module's configurations for the `http` block, the current `server` or
    /// `upstream` block, and the current block.
    pub fn module_confs(&self) -> [*mut c_void; 3] {
        let context = self.http_context();
        // SAFETY: each array has an element at every HTTP module's index.
        [context.main_conf, context.srv_conf, context.loc_conf]
            .map(|confs| unsafe { *confs.add(module_index()) })
    }

    pub fn core_main_conf(&self) -> *mut ngx_http_core_main_conf_t {
        // SAFETY: inside `http`, the array has an element at every HTTP module's index.
        unsafe {
            *self
                .http_context()
                .main_conf
                .add(ngx_http_core_module.ctx_index)
        }
        .cast()
    }

    pub fn core_location_conf(&self) -> *mut ngx_http_core_loc_conf_t {
        // SAFETY: inside `http`, the array has an element at every HTTP module's index.
        unsafe {
            *self
                .http_context()
                .loc_conf
                .add(ngx_http_core_module.ctx_index)
        }
        .cast()
    }

    /// Defines a variable. `flags` are nginx's `NGX_HTTP_VAR_*`, and `get` is passed `data`.
    pub fn add_variable(
        &self,
        name: &str,
        flags: u32,
        get: ngx_http_get_variable_pt,
        data: usize,
    ) -> Result<(), ConfigFailure> {
        let mut name = to_ngx_str(name.as_bytes());
        // SAFETY: the parser is live, and nginx copies the name.
        let variable = unsafe {
            ngx_http_add_variable(self.as_http_ptr(), &mut name, flags as ngx_uint_t).as_mut()
        };
        let variable = variable.ok_or(ConfigFailure::AlreadyLogged)?;
        (variable.get_handler, variable.data) = (get, data);
        Ok(())
    }

    /// Whether nginx or an earlier directive has defined the variable `name`, given in lower case.
    pub fn has_variable(&self, name: &str) -> bool {
        // SAFETY: `variables_keys` holds the variable names for the duration of parsing.
        let variable_names = unsafe {
            match self.is_in_stream() {
                true => &*ol_stream_get_variable_names(self.0),
                false => &(*(*self.core_main_conf()).variables_keys).keys,
            }
            .as_slice::<ngx_hash_key_t>()
        };
        variable_names
            .iter()
            .any(|candidate| candidate.key.as_bytes() == name.as_bytes())
    }

    /// Sets `handler` as the content handler of the current location.
    pub fn set_content_handler(&self, handler: ngx_http_handler_pt) -> Result<(), ConfigFailure> {
        // SAFETY: the pointer is the current block's core configuration, and is not aliased.
        match unsafe { (&raw mut (*self.core_location_conf()).handler).replace(handler) } {
            None => Ok(()),
            Some(_) => Err(ConfigError::conflict(
                "another directive answers this location already",
                "give this one a location of its own",
            )
            .into()),
        }
    }

    /// Adds `handler` before the `access_log` handler. Lua's is inserted before it later, because
    /// that module's `postconfiguration` runs after this one's.
    pub fn prepend_log_handler(&self, handler: ngx_http_handler_pt) -> Result<(), ConfigFailure> {
        let phase = ngx_http_phases_NGX_HTTP_LOG_PHASE;
        self.add_phase_handler(phase, handler)?;
        // SAFETY: `handlers` is an array of this type, which is not aliased.
        unsafe {
            let handlers = &(*self.core_main_conf()).phases[phase as usize].handlers;
            let first = handlers.elts.cast::<ngx_http_handler_pt>();
            std::slice::from_raw_parts_mut(first, handlers.nelts).rotate_right(1);
        }
        Ok(())
    }

    /// Returns the lower-case names of the variables that directives have referenced so far.
    pub fn list_referenced_variables(&self) -> Vec<String> {
        // SAFETY: `variables` is an array of this type. It is zeroed until the first reference.
        let variables = unsafe {
            (*self.core_main_conf())
                .variables
                .as_slice::<ngx_http_variable_t>()
        };
        Vec::from_iter(variables.iter().map(|variable| variable.name.to_string()))
    }

    pub fn add_phase_handler(
        &self,
        phase: ngx_http_phases,
        handler: ngx_http_handler_pt,
    ) -> Result<(), ConfigFailure> {
        // SAFETY: each phase has a handler array, and the pushed element is not aliased.
        unsafe {
            let element =
                ngx_array_push(&raw mut (*self.core_main_conf()).phases[phase as usize].handlers);
            *element
                .cast::<ngx_http_handler_pt>()
                .as_mut()
                .ok_or(ConfigFailure::AlreadyLogged)? = handler;
        }
        Ok(())
    }

    /// Returns the index of the variable `name` in `r->variables`.
    pub fn get_variable_index(&self, name: &str) -> Result<usize, ConfigFailure> {
        let mut name = to_ngx_str(name.as_bytes());
        // SAFETY: the parser is live, and nginx copies the name.
        let index = unsafe { ngx_http_get_variable_index(self.as_http_ptr(), &mut name) };
        index.try_into().map_err(|_| ConfigFailure::AlreadyLogged)
    }

    pub fn warn(&self, location: &SourceLocation, message: impl Display) {
        self.log()
            .write(NGX_LOG_WARN, format_args!("{message}{location}"));
    }

    pub fn upstreams(&self) -> &[*mut ngx_http_upstream_srv_conf_t] {
        // SAFETY: the parser is live, and `upstreams` is an array of this pointer type.
        unsafe {
            let main_conf = *self
                .http_context()
                .main_conf
                .add(ngx_http_upstream_module.ctx_index);
            (*main_conf.cast::<ngx_http_upstream_main_conf_t>())
                .upstreams
                .as_slice()
        }
    }

    /// Stores `value` in `field`, or reports a duplicate directive if `field` is already set.
    pub fn set_once<T>(&self, field: &mut Option<T>, value: T) -> Result<(), ConfigFailure> {
        match field.replace(value) {
            None => Ok(()),
            Some(_) => Err(ConfigError::Duplicate(self.raw_arguments()[0].to_string()).into()),
        }
    }

    /// Returns the current block's configuration for the built-in `module`, if nginx has that
    /// module.
    pub fn find_location_conf(&self, module: &str) -> Option<*mut c_void> {
        let cycle = self.cycle();
        // SAFETY: a cycle lists `modules_n` named modules, and `loc_conf` has an element at every
        // HTTP module's index.
        unsafe {
            let mut modules = std::slice::from_raw_parts(cycle.modules, cycle.modules_n).iter();
            let get_name = |module: *mut ngx_module_t| std::ffi::CStr::from_ptr((*module).name);
            let matching_module =
                modules.find(|&&candidate| get_name(candidate).to_bytes() == module.as_bytes())?;
            Some(
                *self
                    .http_context()
                    .loc_conf
                    .add((**matching_module).ctx_index),
            )
        }
    }

    fn http_context(&self) -> &ngx_http_conf_ctx_t {
        // SAFETY: inside `http`, `ctx` points to an `ngx_http_conf_ctx_t`.
        unsafe { &*(*self.as_http_ptr()).ctx.cast() }
    }

    fn as_http_ptr(&self) -> *mut ngx_conf_t {
        assert!(!self.is_in_stream(), "the parser is outside the http block");
        self.0
    }
}

pub fn to_path(text: &ngx_str_t) -> &Path {
    OsStr::from_bytes(text.as_bytes()).as_ref()
}
