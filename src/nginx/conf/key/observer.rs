//! Records the `map` and `set` directives of the `http` block in a [`VariableGraph`].
//!
//! nginx compiles them to private structures, and offers no hook. So while the block is parsed, the
//! cycle's list of modules holds copies of their modules, whose handlers call the originals and
//! then record the arguments. The modules themselves, which other cycles share, are not changed.

use std::ffi::{c_char, c_void};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use nginx_sys::*;

use crate::config::VariableGraph;
use crate::nginx::sys::parser::Parser;

const MODULES: [&[u8]; 4] = [
    b"ngx_http_rewrite_module",
    b"ngx_http_map_module",
    b"ngx_http_geo_module",
    b"ngx_http_split_clients_module",
];
const DIRECTIVES: [&[u8]; 4] = [b"set", b"map", b"geo", b"split_clients"];

/// Stands in for one module. Its boxes and vectors keep their addresses when it moves.
struct ModuleCopy {
    list_entry: *mut *mut ngx_module_t,
    original: *mut ngx_module_t,
    _module: Box<ngx_module_t>,
    _commands: Vec<ngx_command_t>,
}

/// What the `post` field of a copied command points to.
struct Hook {
    original: *mut ngx_command_t,
    graph: *mut VariableGraph,
}

#[derive(Default)]
pub struct DirectiveObserver {
    copies: Vec<ModuleCopy>,
    graph: Box<VariableGraph>,
}

impl DirectiveObserver {
    /// For `preconfiguration`. `None` if memory has run out.
    pub fn start(&mut self, parser: &Parser) -> Option<()> {
        let cycle = parser.cycle();
        // SAFETY: the cycle owns a list of `modules_n` named modules, and a module's commands end
        // with one that has no name. The copies live until `finish`, or until the cycle is freed.
        unsafe {
            for list_entry in (0..cycle.modules_n).map(|index| cycle.modules.add(index)) {
                let original = *list_entry;
                if !MODULES.contains(&std::ffi::CStr::from_ptr((*original).name).to_bytes()) {
                    continue;
                }
                let mut commands: Vec<ngx_command_t> = Vec::new();
                while commands.last().is_none_or(|last| last.name.len > 0) {
                    let original = (*original).commands.add(commands.len());
                    let command = commands.push_mut(*original);
                    if DIRECTIVES.contains(&command.name.as_bytes()) {
                        let graph = &raw mut *self.graph;
                        command.post = parser.store_in_pool(Hook { original, graph })?.cast();
                        command.set = Some(observe_directive);
                    }
                }
                let mut module = Box::new(*original);
                module.commands = commands.as_mut_ptr();
                *list_entry = &raw mut *module;
                self.copies.push(ModuleCopy {
                    list_entry,
                    original,
                    _module: module,
                    _commands: commands,
                });
            }
        }
        Some(())
    }

    /// Restores the cycle's modules, once the `http` block has been parsed.
    pub fn finish(&mut self) -> VariableGraph {
        for copy in self.copies.drain(..) {
            // SAFETY: the list belongs to the cycle that is being configured.
            unsafe { *copy.list_entry = copy.original };
        }
        std::mem::take(&mut self.graph)
    }
}

unsafe extern "C" fn observe_directive(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    conf: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser and a command that `start` has made. The arguments are
    // copied first, because parsing a block overwrites them.
    unsafe {
        let hook = &*(*command).post.cast::<Hook>();
        let arguments = (*(*cf).args).as_slice::<ngx_str_t>().iter();
        let words = Vec::from_iter(
            arguments.map(|word| String::from_utf8_lossy(word.as_bytes()).into_owned()),
        );
        let block_start = get_file_offset(cf);
        let result =
            ((*hook.original).set).map_or(std::ptr::null_mut(), |set| set(cf, hook.original, conf));
        if !result.is_null() {
            return result;
        }
        Parser::run_callback(cf, |_| {
            let graph = &mut *hook.graph;
            match &words[..] {
                [name, target, value] if name == "set" => graph.add_assignment(target, value),
                [name, source, target] if name == "map" => {
                    graph.add_map(target, source, &read_parsed_text(cf, block_start));
                }
                [_, source, target] => graph.add_map(target, source, ""),
                _ => {}
            }
            Ok(())
        })
    }
}

/// The offset of the next byte to parse.
///
/// # Safety
///
/// `cf` is parsing a file.
unsafe fn get_file_offset(cf: *mut ngx_conf_t) -> u64 {
    // SAFETY: the caller's guarantee. The buffer holds the last bytes that were read.
    unsafe {
        let source = &*(*cf).conf_file;
        let buffer = &*source.buffer;
        source.file.offset as u64 - buffer.last.offset_from_unsigned(buffer.pos) as u64
    }
}

/// The text from offset `start` to the next byte to parse. Empty if the file cannot be read again.
///
/// # Safety
///
/// `cf` is parsing the file that `start` belongs to.
unsafe fn read_parsed_text(cf: *mut ngx_conf_t, start: u64) -> String {
    // SAFETY: the caller's guarantee. The descriptor stays nginx's, and is not closed here.
    let (end, file) = unsafe {
        let descriptor = (*(*cf).conf_file).file.fd;
        (
            get_file_offset(cf),
            ManuallyDrop::new(File::from_raw_fd(descriptor)),
        )
    };
    let mut text = vec![0; end.saturating_sub(start) as usize];
    match file.read_exact_at(&mut text, start) {
        Ok(()) => String::from_utf8_lossy(&text).into_owned(),
        Err(_) => String::new(),
    }
}
