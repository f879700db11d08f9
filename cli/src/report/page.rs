//! Joins the page's files and its data into one document.

use anyhow::Result;
use serde::Serialize;

use super::history::History;
use super::holders;
use super::moments::Moment;
use super::outlook::Claim;
use super::tally::Histogram;
use crate::diagnosis::Failure;

const TEMPLATE: &str = include_str!("page/page.html");
const STYLE: &str =
    concat!(include_str!("page/uplot/uPlot.min.css"), "\n", include_str!("page/page.css"));
const SCRIPT: &str = concat!(
    "/* uPlot:\n",
    include_str!("page/uplot/LICENSE"),
    "*/\n",
    include_str!("page/uplot/uPlot.iife.min.js"),
    include_str!("page/common.js"),
    include_str!("page/charts.js"),
    include_str!("page/timeline.js"),
    include_str!("page/holders.js"),
    include_str!("page/leaks.js"),
    include_str!("page/map.js"),
    include_str!("page/main.js"),
);

/// What the page's scripts read as `report`.
#[derive(Serialize)]
pub struct Report {
    pub file: String,
    pub device: Option<String>,
    pub notes: Vec<String>,
    /// The reports of the file's other devices, to which the page can switch.
    pub others: Vec<Report>,
    pub holders: Vec<holders::Row>,
    /// In order, and never empty.
    pub moments: Vec<Moment>,
    #[serde(flatten)]
    pub subject: Subject,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Subject {
    Snapshot {
        /// Why memory ran out, if it did.
        message: Option<String>,
        sizes: Histogram,
    },
    Trace {
        /// Each with the place of its asker among the holders.
        failures: Vec<(Failure, Option<usize>)>,
        leak_verdict: String,
        /// Whether `leaks` are known to be such.
        is_leaking: bool,
        /// Each growing holder's place and its bytes for each `rate_unit`.
        leaks: Vec<(usize, f64)>,
        rate_unit: &'static str,
        held_without_history: Option<u64>,
        outlook: Vec<Claim>,
        history: Box<History>,
    },
}

impl Report {
    pub fn to_html(&self) -> Result<String> {
        // With no `<` in it, no text can end the element that holds the data.
        let data = serde_json::to_string(self)?.replace('<', "\\u003c");
        // The data goes in last, so that nothing in it is taken for a placeholder.
        let page = TEMPLATE.replace("/*STYLE*/", STYLE).replace("/*SCRIPT*/", SCRIPT);
        Ok(page.replace("/*DATA*/", &data))
    }
}
