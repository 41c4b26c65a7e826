//! The HTML. Whatever came from a file passes through [`escaped`], and the page has no script.

use super::chart::{self, Line, QUANTITIES};
use super::model::{Figure, Point, Report};
use super::text::{self, escaped};
use super::traffic;
use crate::text::{Result, bytes, counted};
use build_html::{Html, HtmlContainer, Table, TableCell, TableCellType::Header, TableRow};
use std::collections::BTreeSet;
use std::fmt::Write;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#;

pub fn render(report: &Report, title: &str) -> Result<String> {
    let (title, style, mut page) = (escaped(title), include_str!("page.css"), String::new());
    writeln!(page, "{HEAD}\n<title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>")?;
    let figures = || report.sections.iter().flat_map(|section| &section.figures);
    if let wrong @ 1.. = figures().map(|figure| figure.wrong.len()).sum() {
        let rows = counted(wrong, "row");
        writeln!(
            page,
            r#"<p class="wrong">Wrong results in {rows}, listed under the figures.</p>"#
        )?;
    }
    report
        .remarks
        .iter()
        .try_for_each(|it| writeln!(page, r#"<p class="note">{}</p>"#, escaped(it)))?;

    let matrices = report.statistics.traffic();
    if report.sections.len() + usize::from(!matrices.is_empty()) > 1 {
        page += "<nav><ul>\n";
        for (index, section) in report.sections.iter().enumerate() {
            writeln!(
                page,
                r##"<li><a href="#section-{index}">{}</a></li>"##,
                escaped(&section.title)
            )?;
        }
        if !matrices.is_empty() {
            page += "<li><a href=\"#traffic\">Traffic</a></li>\n";
        }
        page += "</ul></nav>\n";
    }
    for (index, section) in report.sections.iter().enumerate() {
        let (title, facts) = (escaped(&section.title), escaped(section.facts.join(" · ")));
        writeln!(page, r#"<h2 id="section-{index}">{title}</h2><p class="note">{facts}</p>"#)?;
        section.figures.iter().try_for_each(|it| figure(&mut page, it))?;
    }
    if !matrices.is_empty() {
        page += "<h2 id=\"traffic\">Traffic</h2>\n";
        page += "<p class=\"note\">Payload from each rank (a row) to each rank (a column)</p>\n";
        matrices.iter().try_for_each(|matrix| traffic::render(&mut page, matrix))?;
    }
    if let anonymous @ 1.. = report.statistics.anonymous() {
        let sets = counted(anonymous, "set");
        writeln!(page, r#"<p class="note">Not drawn: {sets} of statistics without a rank.</p>"#)?;
    }
    page += "<footer><p>A size is that of a rank's larger buffer. Bus bandwidth is by NCCL's formula.</p>";
    let (version, files) = (env!("CARGO_PKG_VERSION"), counted(report.files.len(), "file"));
    list(&mut page, &format!("Drawn by collrs {version} from {files}"), &report.files, "")?;
    Ok(page + "</footer>\n</html>\n")
}

fn list(page: &mut String, summary: &str, items: &[String], attributes: &str) -> Result {
    if !items.is_empty() {
        writeln!(page, "<details{attributes}><summary>{summary}</summary><ul>")?;
        items.iter().try_for_each(|item| writeln!(page, "<li>{}</li>", escaped(item)))?;
        *page += "</ul></details>\n";
    }
    Ok(())
}

fn figure(page: &mut String, figure: &Figure) -> Result {
    write!(page, "<figure><h3>{}", escaped(&figure.title))?;
    match figure.curves.iter().filter(|curve| curve.source.simulated.is_some()).count() {
        0 => {}
        all if all == figure.curves.len() => *page += r#" <span class="badge">simulated</span>"#,
        _ => *page += r#" <span class="badge">dashed lines are simulated</span>"#,
    }
    *page += "</h3>\n";
    let machines = figure.machines();
    for (machine, number) in machines.iter().zip(1..).filter(|it| !it.0.is_empty()) {
        let number = if machines.len() > 1 { format!(" {number}") } else { String::new() };
        writeln!(page, r#"<p class="note">Simulated machine{number}: {}</p>"#, escaped(machine))?;
    }
    for lines in chart::lines(figure) {
        let mut charts = String::new();
        for quantity in &QUANTITIES {
            if let Some(svg) = quantity.chart(&lines)? {
                let name = format!("{} of {} by size", quantity.name, escaped(&figure.title));
                writeln!(charts, r#"<div role="img" aria-label="{name}">{svg}</div>"#)?;
            }
        }
        if !charts.is_empty() {
            legend(page, &lines)?;
            writeln!(page, r#"<div class="charts">{charts}</div>"#)?;
            let choices = Vec::from_iter(lines.iter().filter_map(choices));
            list(page, "Algorithms", &choices, if choices.len() == 1 { " open" } else { "" })?;
        }
        numbers(page, &lines, charts.is_empty())?;
    }
    let (wrong, skipped) =
        (counted(figure.wrong.len(), "row"), counted(figure.skipped.len(), "row"));
    list(
        page,
        &format!("Wrong results, not drawn: {wrong}"),
        &figure.wrong,
        r#" class="wrong" open"#,
    )?;
    list(page, &format!("Skipped: {skipped}"), &figure.skipped, "")?;
    *page += "</figure>\n";
    Ok(())
}

fn key(line: &Line) -> String {
    format!(
        r#"<b style="color:#{:06x}">{}</b>&nbsp;{}"#,
        line.colour(),
        line.glyph(),
        escaped(&line.label)
    )
}

fn legend(page: &mut String, lines: &[Line]) -> Result {
    let items = String::from_iter(lines.iter().map(|line| format!("<li>{}</li>", key(line))));
    Ok(writeln!(page, r#"<ul class="legend">{items}</ul>"#)?)
}

/// The algorithms along a line, unless its label says it all.
fn choices(line: &Line) -> Option<String> {
    let stretch = |points: &[Point]| {
        let [first, last] = [0, points.len() - 1].map(|at| bytes(points[at].bytes));
        let sizes =
            if first == last { format!("at {first}") } else { format!("from {first} to {last}") };
        let algorithm = points[0].algorithm.as_ref().filter(|it| **it != line.label)?;
        Some(format!("{algorithm} {sizes}"))
    };
    let stretches = line.points.chunk_by(|point, next| point.algorithm == next.algorithm);
    let stretches = Vec::from_iter(stretches.filter_map(stretch));
    (!stretches.is_empty()).then(|| format!("{}: {}", line.label, stretches.join(", ")))
}

fn numbers(page: &mut String, lines: &[Line], open: bool) -> Result {
    let open = if open { " open" } else { "" };
    let compared = lines.len() > 1 && lines.iter().all(|line| line.simulated == lines[0].simulated);
    let fastest = if compared { "; the fastest in bold" } else { "" };
    write!(page, "<details{open}><summary>Numbers: microseconds, and bus GB/s{fastest}</summary>")?;
    let heading =
        |line| TableCell::new(Header).with_attributes([("colspan", "2")]).with_raw(key(line));
    let first = |text| TableRow::new().with_cell(TableCell::new(Header).with_raw(text));
    let headings = lines.iter().map(heading).fold(first("size".into()), TableRow::with_cell);
    let mut table =
        Table::new().with_attributes([("class", "numbers")]).with_custom_header_row(headings);
    let points = || lines.iter().flat_map(|line| &line.points);
    for size in BTreeSet::from_iter(points().map(|point| point.bytes)) {
        let found = Vec::from_iter(lines.iter().map(|line| {
            line.points.binary_search_by_key(&size, |it| it.bytes).ok().map(|at| &line.points[at])
        }));
        let best = found.iter().flatten().map(|it| it.time_us).fold(f64::MAX, f64::min);
        let mut row = first(bytes(size));
        for point in found {
            let [time, rate] =
                point.map(|it| [it.time_us, it.bus_gb_per_s].map(text::number)).unwrap_or_default();
            let class =
                point.filter(|it| compared && it.time_us == best).map(|_| ("class", "best"));
            row.add_cell(TableCell::default().with_attributes(class).with_raw(time));
            row.add_cell(TableCell::default().with_raw(rate));
        }
        table.add_custom_body_row(row);
    }
    Ok(writeln!(page, r#"<div class="scroll">{}</div></details>"#, table.to_html_string())?)
}
