//! Reads tor's configuration: its syntax, and the table of options.
