//! The rows of the options that Tearless obeys. Names and meanings are those of tor's manual page.
//!
//! A row reads `Name: Type = "default" => field, property(), ...;` under its description. The
//! types are in [`super::types`], and the properties are the methods of [`Row`]. From the rows come
//! the structs with those fields, the code that fills them, and `docs/reference/options.md`.
//!
//! A row has no field if its lines have a syntax of their own, or must be readable without judging
//! any other option. A module under `config` then reads it.

use super::types::ValueType;
use crate::report::Report;
use crate::row::Row;
use crate::setting::Setting;

/// Rows under one heading of the reference page.
#[cfg_attr(not(test), expect(dead_code, reason = "a test writes the page"))]
pub(super) struct Section {
    pub title: &'static str,
    /// Markdown that comes before the rows.
    pub introduction: &'static str,
    pub rows: &'static [Row],
}

/// The value that the last of `lines` gives to the option `name`, or else its default. The default
/// also stands in for a malformed value, so that reading goes on to find every mistake.
pub(crate) fn read<T: ValueType>(name: &str, lines: &[Setting], report: &mut Report) -> T::Value {
    let mut given = None;
    for line in lines.iter().filter(|line| line.name() == name) {
        given = T::read(line, report);
    }
    given.unwrap_or_else(|| {
        let mut rows = sections().flat_map(|section| section.rows);
        let row = rows.find(|row| row.name == name).expect("the option has a row");
        let default = row.default_on(is_testing_network(lines)).unwrap_or_default();
        T::parse(default).expect("an option has a valid default, or is optional")
    })
}

fn is_testing_network(lines: &[Setting]) -> bool {
    lines.iter().any(|line| line.name() == "TestingTorNetwork" && line.value == b"1")
}

macro_rules! table {
    (
        $(#[doc = $about:literal])+
        struct $group:ident for $scope:ident {$(
            $(#[doc = $introduction:literal])*
            $title:literal {$(
                $(#[doc = $description:literal])+
                $name:ident: $type:ty $(= $default:literal)? $(=> $field:ident)?
                    $(, $property:ident($($argument:literal)?))*;
            )*}
        )+}
    ) => {
        pub(super) static SECTIONS: &[super::Section] = &[$(super::Section {
            title: $title,
            introduction: concat!($($introduction, "\n"),*),
            rows: &[$(
                super::Row::new(
                    stringify!($name),
                    <$type as ValueType>::KIND,
                    crate::row::Scope::$scope,
                    concat!($($description),+),
                )
                $(.with_default($default))?
                $(.$property($($argument)?))*
            ),*],
        },)+];

        $(#[doc = $about])+
        #[derive(Clone, Debug, PartialEq)]
        pub struct $group {$($($(
            #[doc = concat!("The value of `", stringify!($name), "`.")]
            pub $field: <$type as ValueType>::Value,
        )?)*)+}

        impl $group {
            pub(crate) fn read(lines: &[super::Setting], report: &mut super::Report) -> Self {
                Self {$($($($field: super::read::<$type>(stringify!($name), lines, report),)?)*)+}
            }
        }
    };
}

// The macro is in scope only below its definition.
pub(crate) mod bridges;
pub(crate) mod control;
pub(crate) mod daemon;
pub(crate) mod entrances;
pub(crate) mod nodes;
pub(crate) mod reach;
pub(crate) mod relay;
pub(crate) mod service;
pub(crate) mod steering;

/// All sections, in the order of the reference page.
pub(super) fn sections() -> impl Iterator<Item = &'static Section> {
    let files = [
        daemon::SECTIONS,
        reach::SECTIONS,
        bridges::SECTIONS,
        nodes::SECTIONS,
        entrances::SECTIONS,
        control::SECTIONS,
        steering::SECTIONS,
        service::SECTIONS,
        relay::SECTIONS,
    ];
    files.into_iter().flatten()
}
