//! The path of an output file, in which `%h` is the host, `%p` the process, `%r` its rank and `%%`
//! a percent sign.

use std::fmt;
use std::path::PathBuf;

/// Launchers that run inside other launchers come first.
const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// The calling process's rank in a parallel job, or 0 outside one.
pub fn rank() -> u64 {
    let read = |name: &&str| std::env::var(name).ok()?.trim().parse().ok();
    RANK_VARIABLES.iter().find_map(read).unwrap_or(0)
}

#[derive(Debug, PartialEq, Eq)]
pub struct BadPlaceholder;

impl fmt::Display for BadPlaceholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the placeholders in a path are %h, %p, %r and %%")
    }
}

impl std::error::Error for BadPlaceholder {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputPath {
    text: String,
    /// Where the process was when the path was given. It may have moved on by the time it writes.
    folder: PathBuf,
}

impl OutputPath {
    pub fn new(text: &str) -> Result<OutputPath, BadPlaceholder> {
        fill(text, "", 0, 0)?;
        Ok(OutputPath { text: text.into(), folder: std::env::current_dir().unwrap_or_default() })
    }

    /// As it was given.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text from the root, so that it names the same file for a process in another folder.
    pub fn absolute_text(&self) -> String {
        let folder = PathBuf::from(self.folder.to_string_lossy().replace('%', "%%"));
        folder.join(&self.text).to_string_lossy().into_owned()
    }

    /// The path for the calling process.
    pub fn expand(&self, host: &str) -> PathBuf {
        let filled = fill(&self.text, host, std::process::id(), rank());
        self.folder.join(filled.expect("`new` checked the placeholders"))
    }
}

fn fill(text: &str, host: &str, process: u32, rank: u64) -> Result<String, BadPlaceholder> {
    let mut path = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character != '%' {
            path.push(character);
            continue;
        }
        match characters.next() {
            Some('h') => path += host,
            Some('p') => path += &process.to_string(),
            Some('r') => path += &rank.to_string(),
            Some('%') => path.push('%'),
            _ => return Err(BadPlaceholder),
        }
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_replaced_once() {
        assert_eq!(fill("%h/%%p-%p.%r%%", "node%p", 42, 3).unwrap(), "node%p/%p-42.3%");
    }

    #[test]
    fn other_placeholders_are_refused() {
        for bad in ["a%", "a%d", "%%%"] {
            assert_eq!(OutputPath::new(bad), Err(BadPlaceholder), "{bad}");
        }
    }

    #[test]
    fn a_percent_sign_in_the_folder_is_no_placeholder() {
        let path = OutputPath { text: "%h.log".into(), folder: "/100%p".into() };
        assert_eq!(path.expand("node"), PathBuf::from("/100%p/node.log"));
        let moved = OutputPath::new(&path.absolute_text()).unwrap();
        assert_eq!(moved.expand("node"), path.expand("node"));
    }
}
