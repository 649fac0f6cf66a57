//! Takes a plan's report, and gives it as text for a person.

use jiff::ToSpan;

use super::report::{ActionReport, Amount, Comparison, HORIZON_DAYS, Kept, Report, Tally, date};
use crate::cli::output::{bytes, cells, count, plural, printable, table};

const BAR_WIDTH: usize = 40;
const WEEK_DAYS: usize = 7;

pub fn render(report: &Report) -> String {
    let Report { policy, pool, bucket, at, listed, .. } = report;
    let title = format!("Policy {policy}: bucket {bucket} on pool {pool}, at {at:.0}");
    let sections = [
        format!("{}\nListed {}.\n", printable(&title), amount(listed)),
        rules(report),
        report.actions.iter().filter_map(size).collect(),
        samples(report),
        chart(report),
        kept(&report.kept),
        report.comparison.as_ref().map(comparison).unwrap_or_default(),
        report.notes.iter().map(|note| format!("Note: {}\n", printable(note))).collect(),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn amount(amount: &Amount) -> String {
    format!("{} ({})", plural(amount.versions, "version"), bytes(amount.bytes))
}

fn rules(report: &Report) -> String {
    let rows = report.actions.iter().map(|row| {
        let due = if row.enabled { effects(&row.due) } else { "disabled".to_owned() };
        [row.rule_id.clone(), row.action_kind.to_string(), due, effects(&row.upcoming)]
    });
    let total = if report.due.total() == 0 { "nothing".to_owned() } else { effects(&report.due) };
    format!("{}\nDue: {total}.\n", table(["RULE", "ACTION", "DUE", &format!("NEXT {HORIZON_DAYS} DAYS")], rows))
}

fn size(row: &ActionReport) -> Option<String> {
    let (size, limit) = (bytes(row.size_bytes?), bytes(row.max_size_bytes?));
    Some(format!("Rule {} matches {size}, and its limit is {limit}.\n", printable(&row.rule_id)))
}

fn effects(tally: &Tally) -> String {
    let effects = [
        (tally.deleted.versions, format!("delete {}", amount(&tally.deleted))),
        (tally.hidden.versions, format!("hide {}", amount(&tally.hidden))),
        (tally.markers, format!("remove {}", plural(tally.markers, "marker"))),
        (tally.uploads, format!("abort {}", plural(tally.uploads, "upload"))),
    ];
    listing(effects).unwrap_or_else(|| "-".to_owned())
}

/// The phrases whose number is not zero.
fn listing(phrases: impl IntoIterator<Item = (u64, String)>) -> Option<String> {
    let phrases: Vec<_> = phrases.into_iter().filter(|(number, _)| *number > 0).map(|(_, phrase)| phrase).collect();
    (!phrases.is_empty()).then(|| phrases.join(", "))
}

fn indented(keys: &[String]) -> String {
    keys.iter().map(|key| format!("  {}\n", printable(key))).collect()
}

fn samples(report: &Report) -> String {
    let block = |row: &ActionReport| {
        let keys = indented(&row.sample_keys);
        format!("Due under {} ({}), for example:\n{keys}", printable(&row.rule_id), row.action_kind)
    };
    report.actions.iter().filter(|row| !row.sample_keys.is_empty()).map(block).collect()
}

fn chart(report: &Report) -> String {
    if report.upcoming.is_empty() {
        return format!("Nothing else falls due in the next {HORIZON_DAYS} days.\n");
    }
    let firsts = date(report.at).series(1.day()).take_while(|day| *day <= date(report.end)).step_by(WEEK_DAYS);
    let week = |first: jiff::civil::Date| {
        let days = || report.upcoming.range(first..first.saturating_add(1.week())).map(|(_, tally)| tally);
        (first, days().map(Tally::total).sum::<u64>(), days().map(|tally| tally.deleted.bytes).sum::<u64>())
    };
    let weeks: Vec<_> = firsts.map(week).collect();
    let most = weeks.iter().map(|(_, total, _)| *total).max().unwrap_or_default();
    let rows = weeks.into_iter().map(|(first, total, freed)| {
        let or_dash = |text| if total == 0 { "-".to_owned() } else { text };
        [first.to_string(), or_dash(count(total)), or_dash(bytes(freed)), "█".repeat(cells(total, most, BAR_WIDTH))]
    });
    table(["WEEK FROM", "FALLS DUE", "FREES", ""], rows)
}

fn kept(kept: &Kept) -> String {
    let reasons = [
        (kept.excluded, "excluded"),
        (kept.newest, "among the newest objects"),
        (kept.thinning, "by thinning"),
        (kept.locked, "locked"),
        (kept.unreplicated, "not yet replicated"),
        (kept.doubtful, "under keys that the store lists doubtfully"),
        (kept.unread, "whose tags or lock could not be read"),
    ];
    let phrases = reasons.map(|(number, reason)| (number, format!("{} {reason}", count(number))));
    listing(phrases).map(|phrases| format!("Kept: {phrases}.\n")).unwrap_or_default()
}

fn comparison(comparison: &Comparison) -> String {
    format!(
        "Compared with {}:\nNewly due: {}\n{}No longer due: {}\nDue sooner: {}\n",
        printable(&comparison.with),
        amount(&comparison.newly_due),
        indented(&comparison.sample_keys),
        amount(&comparison.no_longer_due),
        amount(&comparison.sooner),
    )
}
