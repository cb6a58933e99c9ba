//! Memory shared between processes, backed by an anonymous mapping or a state file.

mod backing;
mod id_prefixes;
mod layout;
mod limiter_types;
mod maintenance;
mod mapping;
mod migration;
mod opener;
mod persistent_clock;
mod row_migration;
mod shared;
mod state_file;
mod storage;
mod system_host;
mod zone_memory;

pub use id_prefixes::{IdPrefix, IdPrefixes};
pub use layout::Layout;
pub use maintenance::{request_maintenance, take_maintenance_request};
pub use mapping::Mapping;
pub use opener::{StateFileAccess, StorageOpener, StorageSpec};
pub use persistent_clock::Clocks;
pub use shared::{Shared, SharedWords};
pub use storage::{Storage, StorageError};
pub use system_host::{LostRow, SystemLockHost};
pub use zone_memory::ZoneMemory;
