//! The error type and the error exit status of all commands.

/// An error that stops a command. Its message is shown to the user.
pub type CommandError = Box<dyn std::error::Error + Send + Sync>;

/// Exit status for a command that could not run. clap uses the same value for usage errors.
pub const EXIT_ERROR: u8 = 2;
