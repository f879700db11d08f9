//! The fields of one row, as values.

use anyhow::{Result, anyhow};
use csv::ByteRecord;

use super::table::{Column, Layout};

/// How much of a bad field a message repeats.
const SHOWN_CHARACTERS: usize = 40;

pub struct Row<'a> {
    layout: &'a Layout,
    record: &'a ByteRecord,
}

impl<'a> Row<'a> {
    pub fn new(layout: &'a Layout, record: &'a ByteRecord) -> Self {
        Row { layout, record }
    }

    pub fn has(&self, column: Column) -> bool {
        self.layout.positions[column as usize].is_some()
    }

    /// Empty if the file or the row lacks the column.
    pub fn field(&self, column: Column) -> &'a [u8] {
        let position = self.layout.positions[column as usize];
        let field = position.and_then(|position| self.record.get(position));
        field.unwrap_or_default().trim_ascii()
    }

    pub fn says(&self, action: &str) -> bool {
        self.field(Column::Action).eq_ignore_ascii_case(action.as_bytes())
    }

    pub fn parse<T>(
        &self,
        column: Column,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T> {
        let value = str::from_utf8(self.field(column)).ok().and_then(parse);
        value.ok_or_else(|| anyhow!(self.complaint(column, expected)))
    }

    pub fn number(&self, column: Column) -> Result<u64> {
        self.parse(column, "a whole number, in plain digits", |text| {
            if let Some(digits) = hex_digits(text) {
                return u64::from_str_radix(digits, 16).ok();
            }
            // Data frames write a column with gaps as `4096.0`. `4.000` may mean thousands.
            let whole = text.strip_suffix(".0").or(text.strip_suffix(".00"));
            whole.unwrap_or(text).parse().ok()
        })
    }

    pub fn size(&self) -> Result<u64> {
        self.size_with_exponent().map_or_else(|| self.number(Column::Bytes), Ok)
    }

    pub fn has_rounded_size(&self) -> bool {
        self.size_with_exponent().is_some_and(|bytes| bytes.is_multiple_of(10))
    }

    fn size_with_exponent(&self) -> Option<u64> {
        let field = self.field(Column::Bytes);
        field.iter().find(|byte| byte.eq_ignore_ascii_case(&b'e'))?;
        let bytes: f64 = str::from_utf8(field).ok()?.replace(',', ".").parse().ok()?;
        (bytes >= 0.0 && bytes.fract() == 0.0).then_some(bytes as u64)
    }

    /// A pointer as C libraries print it.
    pub fn pointer(&self, column: Column) -> Result<u64> {
        self.parse(column, "a hexadecimal address", |text| {
            if text.eq_ignore_ascii_case("(nil)") {
                return Some(0);
            }
            u64::from_str_radix(hex_digits(text).unwrap_or(text), 16).ok()
        })
    }

    pub fn complaint(&self, column: Column, expected: &str) -> String {
        let name = self.layout.dialect.names()[column as usize];
        let found = String::from_utf8_lossy(self.field(column));
        let found: String = found.chars().take(SHOWN_CHARACTERS).collect();
        if found.is_empty() {
            format!("`{name}` is missing; expected {expected}")
        } else {
            format!("`{name}` is {found:?}; expected {expected}")
        }
    }
}

fn hex_digits(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}
