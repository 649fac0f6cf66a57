//! What the commands print: tables, JSON, sizes and progress. Text that users wrote can never steer the terminal.

use std::fmt::Display;
use std::io::Write as _;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

const PROGRESS_REDRAW: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, clap::Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl OutputArgs {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }

    pub fn show<T: Serialize>(self, value: &T, as_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        print(&if self.is_json() { to_json(value)? } else { as_text(value) })
    }
}

/// Unlike `print!`, it does not panic on a closed pipe.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

pub fn to_json(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(escape_in_quotes(&serde_json::to_string_pretty(value)?) + "\n")
}

/// For a command that prints one result after another.
pub fn to_json_line(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(escape_in_quotes(&serde_json::to_string(value)?) + "\n")
}

/// On standard error. Work that runs for days goes on if its terminal has gone.
pub fn note(message: impl Display) {
    drop(writeln!(std::io::stderr(), "{}", printable(&message.to_string())));
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// Control characters, and those that reorder or break the text around them.
fn is_unprintable(char: char) -> bool {
    char.is_control()
        || matches!(char, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

pub fn printable(text: &str) -> String {
    replace(text, is_unprintable, |char| char.escape_default().to_string())
}

/// For JSON or YAML whose unprintable characters are all inside double quotes.
pub fn escape_in_quotes(document: &str) -> String {
    replace(document, |char| char != '\n' && is_unprintable(char), |char| format!("\\u{:04x}", u32::from(char)))
}

fn replace(text: &str, is_wrong: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> String {
    let mut out = String::with_capacity(text.len());
    for char in text.chars() {
        if is_wrong(char) { out.push_str(&escape(char)) } else { out.push(char) }
    }
    out
}

pub fn bytes(count: u64) -> String {
    HumanBytes(count).to_string()
}

pub fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

/// Such as `1 version` or `1,200 versions`.
pub fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// How many of `width` cells `part` of `whole` fills. Anything above nothing fills one.
pub fn cells(part: u64, whole: u64, width: usize) -> usize {
    (u128::from(part.min(whole)) * width as u128).div_ceil(u128::from(whole.max(1))) as usize
}

/// Columns as kubectl prints them.
pub fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.add_row(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}

/// A running count on standard error, drawn only on a terminal and wiped when dropped.
/// With a total, even an estimated one, it draws a bar.
pub fn progress(doing: &str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {bar:30} {human_pos}/{human_len} {elapsed}"),
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos} {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = bar.with_style(style).with_message(printable(doing)).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(PROGRESS_REDRAW);
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_cannot_steer_the_terminal() {
        let key = "é\u{1b}[2J\r\n\u{9b}\u{202e}";
        assert_eq!(printable(key), r"é\u{1b}[2J\r\n\u{9b}\u{202e}");
        let json = escape_in_quotes(&serde_json::to_string(key).unwrap());
        assert!(!json.contains(is_unprintable));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), key);
    }

    #[test]
    fn a_table_lines_up_by_display_width() {
        let rows = [["日本語", "a\tb"].map(String::from)];
        assert_eq!(table(["KEY", "SIZE"], rows), "KEY      SIZE\n日本語   a\\tb\n");
    }
}
