//! The spellings of option values. A parser's error says what was expected.

use vralloc_syntax::pairs;

use super::{Limit, OutputPath};
use crate::units::{GIB, KIB, MIB};

pub(super) type Parsed<T> = Result<T, String>;

const UNLIMITED: [&str; 3] = ["none", "unlimited", "off"];

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    if is_one_of(text, &["true", "yes", "on", "1", "t", "y"]) {
        Ok(true)
    } else if is_one_of(text, &["false", "no", "off", "0", "f", "n"]) {
        Ok(false)
    } else {
        Err("true or false".into())
    }
}

pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
        format!("one of {}", names.join(", "))
    })
}

pub(super) fn show_choice<T: PartialEq>(value: T, choices: &[(&str, T)]) -> String {
    let found = choices.iter().find(|(_, choice)| *choice == value);
    found.map_or("", |&(name, _)| name).to_owned()
}

/// `G`, `GB` and `GiB` all mean 2^30, as they do on a GPU's label.
pub(super) fn size(text: &str) -> Parsed<u64> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text);
    parsed.map_err(|_| "a size such as 512MiB".into())
}

pub(super) fn size_or_none(text: &str) -> Parsed<u64> {
    if is_one_of(text, &UNLIMITED) { Ok(u64::MAX) } else { size(text) }
}

pub(super) fn size_or_auto(text: &str) -> Parsed<Option<u64>> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { size_or_none(text).map(Some) }
}

pub(super) fn show_size(bytes: u64) -> String {
    let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
    match units.into_iter().find(|&(unit, _)| bytes >= unit && bytes.is_multiple_of(unit)) {
        Some((unit, name)) => format!("{}{name}", bytes / unit),
        None if bytes == u64::MAX => "none".into(),
        None => format!("{bytes}B"),
    }
}

pub(super) fn share(text: &str) -> Parsed<f64> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| "0 to 1, or 0% to 100%".into())
}

pub(super) fn show_share(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

pub(super) fn ratio(text: &str) -> Parsed<f64> {
    let ratio = text.parse().ok().filter(|ratio| (1.01..=16.0).contains(ratio));
    ratio.ok_or_else(|| "a number from 1.01 to 16".into())
}

pub(super) fn milliseconds(text: &str) -> Parsed<u64> {
    text.parse::<u32>().map(u64::from).map_err(|_| "a whole number of milliseconds".into())
}

pub(super) fn limit(text: &str) -> Parsed<Limit> {
    // Nobody limits a GPU to 80 bytes: a bare number that small is a mistyped share or size.
    let lacks_unit = text.parse::<f64>().is_ok_and(|number| number < KIB as f64);
    match (share(text), size_or_none(text)) {
        (Ok(share), _) => Ok(Limit::Fraction(share)),
        (_, Ok(u64::MAX)) => Ok(Limit::None),
        (_, Ok(bytes)) if !lacks_unit => Ok(Limit::Bytes(bytes)),
        _ => Err("a size such as 20GiB, a share such as 0.8 or 80%, or none".into()),
    }
}

/// Here `Limit::None` means that there is nothing to cap, so "unlimited" must not be read as it.
pub(super) fn cap_or_off(text: &str) -> Parsed<Limit> {
    match limit(text) {
        _ if boolean(text) == Ok(false) => Ok(Limit::None),
        Ok(Limit::Bytes(0) | Limit::Fraction(0.0)) => Ok(Limit::None),
        Ok(cap) if !is_one_of(text, &["unlimited", "1"]) => Ok(cap),
        _ => Err("a size such as 16GiB, a share of the host's memory such as 25%, or none".into()),
    }
}

pub(super) fn show_limit(limit: Limit) -> String {
    match limit {
        Limit::None => "none".into(),
        Limit::Bytes(bytes) => show_size(bytes),
        Limit::Fraction(share) => show_share(share),
    }
}

pub(super) fn path(text: &str) -> Parsed<Option<OutputPath>> {
    let expected = || "a file's path, in which % starts %h, %p, %r or %%, or none".to_owned();
    match boolean(text) {
        Ok(false) => Ok(None),
        _ if text.eq_ignore_ascii_case("none") => Ok(None),
        Err(_) if !text.is_empty() => OutputPath::new(text).map(Some).map_err(|_| expected()),
        _ => Err(expected()),
    }
}

pub(super) fn show_path(path: Option<&OutputPath>) -> String {
    let text = path.map_or("none", OutputPath::text);
    // A path with both kinds of quote was given bare, so it is shown bare.
    pairs::quote(text).unwrap_or(text.into()).into_owned()
}
