//! What each shortcut of the performance analysis does.
