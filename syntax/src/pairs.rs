//! Lists of `name:value` pairs, and the quotes in them.
//!
//! A value that begins with a quote runs to the next quote of that kind, so it can hold
//! separators. Nothing is escaped. A quote within a value, as in `it's.vrec`, is a plain character.
//!
//! Quotes may also stand around a name, some pairs or the whole list, since environment files and
//! job schedulers often pass on the ones that a shell would have removed. Those are dropped.

use std::borrow::Cow;
use std::fmt;

const QUOTES: [char; 2] = ['"', '\''];
const SEPARATORS: [char; 4] = [',', ';', '\n', '\r'];
const ASSIGNMENTS: [char; 2] = [':', '='];
/// What is dropped around the whole list: quotes, and the byte order mark of a Windows editor.
const WRAPPERS: [char; 3] = ['"', '\'', '\u{feff}'];

/// Neither part has spaces or quotes around it. A name alone has an empty value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub struct BadQuote<'a> {
    name: &'a str,
    quote: char,
    is_closed: bool,
}

impl fmt::Display for BadQuote<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BadQuote { name, quote, is_closed } = self;
        if *is_closed {
            write!(f, "the value of '{name}' goes on after its closing quote ({quote})")
        } else {
            write!(f, "the value of '{name}' opens a quote ({quote}) that is never closed")
        }
    }
}

/// The pairs of `text`, in order. Empty items are left out.
pub fn split(text: &str) -> Result<Vec<Pair<'_>>, BadQuote<'_>> {
    let mut scanner = Scanner { rest: text.trim(), outer_quote: None };
    let mut pairs = Vec::new();
    while scanner.find_pair() {
        pairs.push(scanner.pair()?);
    }
    Ok(pairs)
}

/// `value` in a form that [`split`] reads back unchanged. `None` if it needs quotes and holds both
/// kinds.
pub fn quote(value: &str) -> Option<Cow<'_, str>> {
    if !value.contains(SEPARATORS) && !value.starts_with(QUOTES) && !value.ends_with(WRAPPERS) {
        return Some(value.into());
    }
    let unused = QUOTES.into_iter().find(|&quote| !value.contains(quote))?;
    Some(format!("{unused}{value}{unused}").into())
}

/// A value that stands alone, such as a flag's, without the quotes around it.
pub fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    QUOTES.into_iter().find_map(inside).map_or(value, str::trim)
}

struct Scanner<'a> {
    rest: &'a str,
    /// The quote that opened before a name and has not closed yet.
    outer_quote: Option<char>,
}

impl<'a> Scanner<'a> {
    /// Moves to the next name, if there is one.
    fn find_pair(&mut self) -> bool {
        let is_filler = |c: char| c.is_whitespace() || SEPARATORS.contains(&c) || is_wrapper(c);
        let filler = self.take_until(|c| !is_filler(c));
        self.outer_quote = filler.chars().find(|c| QUOTES.contains(c)).or(self.outer_quote);
        !self.rest.is_empty()
    }

    fn pair(&mut self) -> Result<Pair<'a>, BadQuote<'a>> {
        let name = self.take_bare(|c| SEPARATORS.contains(&c) || ASSIGNMENTS.contains(&c));
        let Some(after) = self.rest.strip_prefix(ASSIGNMENTS) else {
            return Ok(Pair { name, value: "" });
        };
        self.rest = after;
        self.take_until(|c| SEPARATORS.contains(&c) || !c.is_whitespace());
        // In `"summary:"` the last quote ends the list, and opens nothing.
        let ends_list = self.rest.chars().all(is_wrapper);
        let value = match self.rest.chars().next() {
            Some(quote) if QUOTES.contains(&quote) && !ends_list => {
                self.take_quoted(name, quote)?
            }
            _ => self.take_bare(|c| SEPARATORS.contains(&c)),
        };
        Ok(Pair { name, value })
    }

    fn take_quoted(&mut self, name: &'a str, quote: char) -> Result<&'a str, BadQuote<'a>> {
        let parts = self.rest[quote.len_utf8()..].split_once(quote);
        let (value, after) = parts.ok_or(BadQuote { name, quote, is_closed: false })?;
        self.rest = after;
        match self.take_bare(|c| SEPARATORS.contains(&c)) {
            "" => Ok(value.trim()),
            _ => Err(BadQuote { name, quote, is_closed: true }),
        }
    }

    /// Takes unquoted text, less any quote at its end that belongs to the list.
    fn take_bare(&mut self, is_end: impl Fn(char) -> bool) -> &'a str {
        let text = self.take_until(is_end).trim();
        if self.rest.is_empty() {
            return text.trim_end_matches(WRAPPERS).trim_end();
        }
        let Some(inside) = self.outer_quote.and_then(|quote| text.strip_suffix(quote)) else {
            return text;
        };
        self.outer_quote = None;
        inside.trim_end()
    }

    fn take_until(&mut self, is_end: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(is_end).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}

fn is_wrapper(character: char) -> bool {
    WRAPPERS.contains(&character)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Vec<(&str, &str)> {
        split(text).unwrap().iter().map(|pair| (pair.name, pair.value)).collect()
    }

    #[test]
    fn quotes_are_dropped_wherever_they_enclose_something() {
        for text in [
            "a:x,b:y",
            r#"a:"x",b:"y""#,
            "a = 'x' ; b = ' y '\n",
            r#""a:x,b:y""#,
            r#""a:"x",b:"y"""#,
            r#"'a:"x",b:"y"'"#,
            r#""a:x",b:y"#,
            r#"'a:"x"','b:y'"#,
            r#""a":"x", "b":"y""#,
            "\u{feff}\"a:x\r\nb:y\r\n\"",
            r#""a:x,b:y"#,
            "a:x,b:y'",
        ] {
            assert_eq!(read(text), [("a", "x"), ("b", "y")], "{text}");
        }
    }

    #[test]
    fn a_quoted_value_may_hold_separators_and_the_other_quote() {
        assert_eq!(read("a:\"x,b:y;\nit's\",c"), [("a", "x,b:y;\nit's"), ("c", "")]);
    }

    #[test]
    fn a_quote_within_a_value_is_a_plain_character() {
        assert_eq!(read("a:it's,b:dogs',c:5\"x"), [("a", "it's"), ("b", "dogs'"), ("c", "5\"x")]);
        assert_eq!(read("\"a:dogs',b:y\""), [("a", "dogs'"), ("b", "y")]);
    }

    #[test]
    fn a_value_may_be_empty() {
        for text in ["a", "a:", "a:''", "'a:'", "'a'", "a:\n", "a:\"\","] {
            assert_eq!(read(text), [("a", "")], "{text}");
        }
        assert_eq!(read("a:\nb"), [("a", ""), ("b", "")]);
    }

    #[test]
    fn an_unbalanced_quote_is_an_error_that_names_the_option() {
        for (text, cause) in [
            ("a:\"x", "'a' opens a quote (\") that is never closed"),
            ("a:x,b:'y\"", "'b' opens a quote (') that is never closed"),
            ("a:\"x,b:\"y\"", "'a' goes on after its closing quote"),
            ("a:'x'y", "'a' goes on after its closing quote"),
        ] {
            let message = split(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn what_is_quoted_is_read_back() {
        for value in ["x", "x,y", "'tis", "dogs'", "\"x\"", "it's;", "a\"b'c"] {
            let text = format!("a:{0},b:{0}", quote(value).unwrap());
            assert_eq!(read(&text), [("a", value), ("b", value)]);
        }
        assert_eq!(quote("\",'"), None);
    }
}
