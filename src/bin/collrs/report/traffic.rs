//! A communicator's traffic, as a table whose cells are shaded by their bytes.

use super::text::escaped;
use crate::text::{bytes, counted};
use build_html::{Html, HtmlContainer, Table, TableCell, TableCellType::Header, TableRow};
use collrs::internal::Traffic;
use std::collections::BTreeMap;
use std::fmt::{self, Write};

/// Up to this many ranks, a cell has room for its number.
const MOST_WRITTEN: usize = 16;
/// With more ranks than this, a cell stands for several.
const MOST_CELLS: usize = 64;

pub fn render(page: &mut String, traffic: &Traffic) -> fmt::Result {
    let Traffic { name, ranks, files, pairs } = traffic;
    let step = ranks.div_ceil(MOST_CELLS);
    let mut cells = BTreeMap::<_, u128>::new();
    for &(from, to, bytes) in pairs.iter().filter(|pair| pair.0.max(pair.1) < *ranks) {
        *cells.entry((from / step, to / step)).or_default() += u128::from(bytes);
    }
    let (total, most) = cells.values().fold((0, 0), |(sum, most), &it| (sum + it, it.max(most)));
    writeln!(page, "<figure><h3>{}: {}</h3>", escaped(name), counted(*ranks, "rank"))?;
    write!(page, r#"<p class="note">{} in all."#, bytes(total))?;
    if step > 1 {
        write!(page, " A cell is the sum over {step} senders and {step} receivers.")?;
    }
    if files < ranks {
        write!(page, " Only {files} of the ranks gave a file, so some traffic may be missing.")?;
    }
    writeln!(page, "</p>")?;
    if !cells.is_empty() {
        let table = table(*ranks, step, &cells, most).to_html_string();
        writeln!(page, r#"<div class="scroll">{table}</div>"#)?;
        writeln!(page, r#"<p class="note">0 <span class="scale"></span> {}</p>"#, bytes(most))?;
    }
    writeln!(page, "</figure>")
}

fn table(ranks: usize, step: usize, cells: &BTreeMap<(usize, usize), u128>, most: u128) -> Table {
    let (count, written) = (ranks.div_ceil(step), ranks <= MOST_WRITTEN);
    let span = |cell: usize| match (cell * step, ((cell + 1) * step).min(ranks) - 1) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let (class, every) = if written { ("matrix", 1) } else { ("matrix dense", 4) };
    let heading = |spans, first: usize| {
        let cell = TableCell::new(Header)
            .with_attributes([(spans, &*every.min(count - first).to_string())]);
        cell.with_raw(first * step)
    };
    let corner = TableRow::new().with_cell(TableCell::new(Header).with_raw(r"from \ to"));
    let headings = (0..count).step_by(every).map(|first| heading("colspan", first));
    let mut table = Table::new().with_attributes([("class", class)]);
    table.add_custom_header_row(headings.fold(corner, TableRow::with_cell));
    let cell = |from, to| {
        let Some(&moved) = cells.get(&(from, to)) else { return TableCell::default().with_raw("") };
        // The least traffic must still differ from none.
        let heat = format!("--heat:{:.2}", 0.1 + 0.9 * moved as f64 / most as f64);
        let title = format!("{} to {}: {}", span(from), span(to), bytes(moved));
        let cell = TableCell::default().with_attributes([("style", &*heat), ("title", &*title)]);
        cell.with_raw(if written { bytes(moved) } else { String::new() })
    };
    for from in 0..count {
        let first = (from % every == 0).then(|| heading("rowspan", from));
        let all = first.into_iter().chain((0..count).map(|to| cell(from, to)));
        table.add_custom_body_row(all.fold(TableRow::new(), TableRow::with_cell));
    }
    table
}
