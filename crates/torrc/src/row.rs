//! One row of the table of options: everything that is known about an option before it is read.

/// The kind of value that an option takes. These are the types that `GETINFO config/names` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// 0 or 1.
    Flag,
    /// 0, 1 or `auto`.
    AutoFlag,
    /// A whole number.
    Number,
    /// A number that may have a decimal point.
    Fraction,
    /// A time, in seconds unless it has a unit.
    Interval,
    /// A time, in milliseconds unless it has a unit.
    Milliseconds,
    /// An amount of data, in bytes unless it has a unit.
    Size,
    /// Any text.
    Text,
    /// The path of a file or a directory.
    Path,
    /// Items with commas between them.
    Commas,
    /// Relays with commas between them.
    Relays,
    /// The option may be given many times, and every line counts.
    List,
    /// tor itself no longer reads the value.
    Obsolete,
}

impl Kind {
    /// The value that a controller means by a key alone, unless that is "unset".
    pub(crate) fn zero(self) -> Option<&'static str> {
        use Kind::*;
        match self {
            AutoFlag => Some("auto"),
            Flag | Number | Fraction | Interval | Milliseconds | Size => Some("0"),
            Text | Path | Commas | Relays | List | Obsolete => None,
        }
    }
}

/// What an option configures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Daemon,
    /// The service of the `HiddenServiceDir` line above it.
    Service,
    /// The relay. Without one, the option has no effect and may change at any time.
    Relay,
}

/// What Tearless does about an option.
///
/// An option that is not implemented is refused if running without it could harm the user, as when
/// it bears on their anonymity or could leak their traffic. It gets a warning if they would only
/// miss it. The text of those three variants completes "not implemented, so ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Support {
    Obeyed,
    Refused(&'static str),
    RefusedInRelay(&'static str),
    Warned(&'static str),
    /// The text says why nobody could miss the option.
    Ignored(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Row {
    pub name: &'static str,
    pub kind: Kind,
    pub scope: Scope,
    pub support: Support,
    /// The default, as a torrc would spell it. For an option that is not implemented, it is the value
    /// that asks for what Tearless does anyway.
    pub default: Option<&'static str>,
    /// Replaces the default under `TestingTorNetwork`.
    pub testing_default: Option<&'static str>,
    /// A second value of an unimplemented option that asks for nothing.
    pub also_harmless: Option<&'static str>,
    pub needs_restart: bool,
    /// For the reference page: the form of the value, if its kind does not tell.
    pub syntax: Option<&'static str>,
    /// For the reference page: what the default stands for, or what happens without one.
    pub default_meaning: Option<&'static str>,
    /// For the reference page, in Markdown.
    pub description: &'static str,
}

impl Row {
    /// An option that is obeyed, can be reloaded, and has no default.
    pub const fn new(
        name: &'static str,
        kind: Kind,
        scope: Scope,
        description: &'static str,
    ) -> Self {
        Self {
            name,
            kind,
            scope,
            support: Support::Obeyed,
            default: None,
            testing_default: None,
            also_harmless: None,
            needs_restart: false,
            syntax: None,
            default_meaning: None,
            description,
        }
    }

    pub const fn with_default(self, value: &'static str) -> Self {
        Self { default: Some(value), ..self }
    }

    pub const fn testing_default(self, value: &'static str) -> Self {
        Self { testing_default: Some(value), ..self }
    }

    pub const fn needs_restart(self) -> Self {
        Self { needs_restart: true, ..self }
    }

    pub const fn syntax(self, form: &'static str) -> Self {
        Self { syntax: Some(form), ..self }
    }

    pub const fn default_meaning(self, meaning: &'static str) -> Self {
        Self { default_meaning: Some(meaning), ..self }
    }

    /// The name under which lines replace one another. The lines of all services form one list.
    pub fn slot(&self) -> &'static str {
        if self.scope == Scope::Service { "HiddenServiceDir" } else { self.name }
    }

    /// Whether a second line adds to the first, instead of replacing it.
    pub fn is_list(&self) -> bool {
        self.scope == Scope::Service
            || matches!(self.kind, Kind::List | Kind::Relays | Kind::Obsolete)
    }

    pub fn is_listener(&self) -> bool {
        self.name.ends_with("Port") && self.kind == Kind::List && self.scope != Scope::Service
    }

    pub fn default_on(&self, is_testing_network: bool) -> Option<&'static str> {
        self.testing_default.filter(|_| is_testing_network).or(self.default)
    }

    /// The values of an unimplemented option that ask for nothing beyond what Tearless does.
    pub fn harmless_values(&self) -> Vec<&'static str> {
        let usual = self.default.or(self.kind.zero());
        usual.into_iter().chain(self.also_harmless).collect()
    }
}
