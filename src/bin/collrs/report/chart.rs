//! Curves on logarithmic axes, as SVG. There is no background, and every colour shows on white and
//! on black.

use super::model::{Curve, Figure, Point, Section};
use super::text::{self, escaped, printable};
use crate::text::bytes;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use std::error::Error;
use std::ops::Range;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const INK: RGBColor = RGBColor(0x73, 0x7c, 0x87);
const COLOURS: [u32; 10] = [
    0x2f7de1, 0xe8710a, 0x1fa363, 0xb35bd6, 0xe0434f, 0x12a5b8, 0xb8960b, 0xe667ae, 0x9c7350,
    0x8892a0,
];
const PANEL: (u32, u32) = (540, 320);

/// The most curves in one chart.
pub const MOST_LINES: usize = COLOURS.len();

/// A curve, ready to draw.
pub struct Line {
    pub label: String,
    /// Picks the colour and the marker. A simulated line has that of its measured twin.
    pub look: usize,
    pub simulated: bool,
    pub points: Vec<Point>,
}

impl Line {
    pub fn colour(&self) -> u32 {
        COLOURS[self.look]
    }

    fn style(&self, width: u32) -> ShapeStyle {
        let [_, red, green, blue] = self.colour().to_be_bytes();
        RGBColor(red, green, blue).stroke_width(width)
    }

    /// The character that looks like its marker.
    pub fn glyph(&self) -> char {
        [['●', '○'], ['■', '□'], ['▲', '△']][self.look % 3][usize::from(self.simulated)]
    }

    fn mark(&self, area: &Area, (x, y): (i32, i32)) -> Result {
        let style = if self.simulated { self.style(1) } else { self.style(1).filled() };
        let corners = vec![(x, y - 4), (x + 4, y + 3), (x - 4, y + 3), (x, y - 4)];
        match self.look % 3 {
            0 => area.draw(&Circle::new((x, y), 3, style))?,
            1 => area.draw(&Rectangle::new([(x - 3, y - 3), (x + 3, y + 3)], style))?,
            _ if self.simulated => area.draw(&PathElement::new(corners, style))?,
            _ => area.draw(&Polygon::new(corners, style))?,
        }
        Ok(())
    }

    fn stroke(&self, area: &Area, path: Vec<(i32, i32)>) -> Result {
        let style = self.style(if self.look == 0 { 3 } else { 2 });
        match self.simulated {
            true => area.draw(&plotters::element::DashedPathElement::new(path, 7, 5, style))?,
            false => area.draw(&PathElement::new(path, style))?,
        }
        Ok(())
    }
}

/// A figure's curves, in sets that each fit one chart.
pub fn lines(figure: &Figure) -> Vec<Vec<Line>> {
    let machines = figure.machines();
    let set = |curves: &[Curve]| {
        let (mut lines, mut names) = (Vec::<Line>::new(), Vec::new());
        for curve in curves {
            let (name, simulated) = (figure.name_of(curve), curve.source.simulated.as_deref());
            let free = |look: &usize| {
                !lines.iter().any(|it| it.look == *look && it.simulated == simulated.is_some())
            };
            let twin = names.iter().position(|other| *other == name).filter(free);
            let look = twin.unwrap_or_else(|| {
                names.push(name.clone());
                names.len() - 1
            });
            let label = match simulated {
                None => name,
                Some(_) if machines.len() == 1 => format!("{name} (simulated)"),
                Some(machine) => {
                    let before = machines.iter().take_while(|it| **it != machine).count();
                    format!("{name} (simulated machine {})", before + 1)
                }
            };
            lines.push(Line {
                label,
                look,
                simulated: simulated.is_some(),
                points: curve.points(),
            });
        }
        lines
    };
    figure.curves.chunks(MOST_LINES).map(set).collect()
}

/// A logarithmic axis, with ticks at round values.
#[derive(Clone)]
struct Axis {
    range: Range<f64>,
    ticks: Vec<f64>,
    label: fn(f64) -> String,
}

impl Axis {
    /// Covers `values`, which are positive, with up to `most` ticks at powers of `base`.
    fn new(
        values: impl Iterator<Item = f64>,
        base: f64,
        most: usize,
        label: fn(f64) -> String,
    ) -> Self {
        let (low, high) =
            values.fold((f64::MAX, 0.0_f64), |(low, high), it| (low.min(it), high.max(it)));
        let margin = (high / low).powf(0.03).max((6.0 * low / high).sqrt());
        let range = low / margin..high * margin;
        let powers = range.start.log(base).floor() as i32..=range.end.log(base).ceil() as i32;
        let within = |stride: i32, steps: &[f64]| {
            let round = powers.clone().filter(|power| power % stride == 0).map(|it| base.powi(it));
            let all = round.flat_map(|round| steps.iter().map(move |step| round * step));
            Vec::from_iter(all.filter(|tick| range.contains(tick)))
        };
        let (finest, strides) = match base {
            10.0 => (vec![&[1.0, 1.5, 2.0, 3.0, 5.0, 7.0][..], &[1.0, 2.0, 5.0]], [1, 2, 3, 6, 12]),
            _ => (vec![&[1.0][..]], [2, 4, 5, 10, 20]),
        };
        let mut choices = finest
            .into_iter()
            .map(|steps| within(1, steps))
            .chain(strides.map(|stride| within(stride, &[1.0])));
        let ticks = choices.find(|ticks| ticks.len() <= most).unwrap_or_default();
        Self { range, ticks, label }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let share = (value / self.range.start).log(self.range.end / self.range.start);
        first + (share * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        (self.label)(*value)
    }
}

/// What a chart shows against size.
pub struct Quantity {
    pub name: &'static str,
    better: &'static str,
    of: fn(&Point) -> f64,
    text: fn(f64) -> String,
}

pub const QUANTITIES: [Quantity; 2] = [
    Quantity { name: "Latency", better: "lower", of: |it| it.time_us, text: text::time },
    Quantity {
        name: "Bus bandwidth",
        better: "higher",
        of: |it| it.bus_gb_per_s,
        text: text::rate,
    },
];

fn write(area: &Area, text: &str, place: (i32, i32), size: u32, side: HPos) -> Result {
    let style = ("sans-serif", size).into_font().color(&INK).pos(Pos::new(side, VPos::Center));
    Ok(area.draw_text(&printable(text), &style, place)?)
}

impl Quantity {
    /// The points that have a place on the axes. A barrier has no size, and one rank no bandwidth.
    fn shown<'a>(&self, line: &'a Line) -> impl Iterator<Item = &'a Point> {
        line.points.iter().filter(|it| it.bytes > 0 && (1e-15..1e15).contains(&(self.of)(it)))
    }

    fn has_points(&self, lines: &[Line]) -> bool {
        lines.iter().any(|line| self.shown(line).next().is_some())
    }

    /// Gives each point's place in the picture, and what a pointer over it should show.
    fn draw(&self, root: &Area, area: &Area, lines: &[Line]) -> Result<Vec<((i32, i32), String)>> {
        let all = || lines.iter().flat_map(|line| self.shown(line));
        let sizes = Axis::new(all().map(|it| it.bytes as f64), 2.0, 7, |size| bytes(size as u128));
        let values = Axis::new(all().map(self.of), 10.0, 9, self.text);
        let mut chart = ChartBuilder::on(area)
            .margin_top(26)
            .margin_right(24)
            .x_label_area_size(26)
            .y_label_area_size(72)
            .build_cartesian_2d(sizes, values)?;
        chart
            .configure_mesh()
            .axis_style(INK.mix(0.7))
            .bold_line_style(INK.mix(0.2))
            .label_style(("sans-serif", 15).into_font().color(&INK))
            .draw()?;
        let heading = format!("{} by size; {} is better", self.name, self.better);
        write(area, &heading, (72, 12), 16, HPos::Left)?;

        let mut tips = Vec::new();
        // The first line is the one that the others are compared with, so it goes on top.
        for line in lines.iter().rev() {
            let place = |it: &Point| chart.backend_coord(&(it.bytes as f64, (self.of)(it)));
            line.stroke(root, self.shown(line).map(place).collect())?;
            for point in self.shown(line) {
                line.mark(root, place(point))?;
                let (size, value) = (bytes(point.bytes), (self.text)((self.of)(point)));
                let by =
                    point.algorithm.as_ref().map(|it| format!(", by {it}")).unwrap_or_default();
                tips.push((place(point), format!("{}: {value} at {size}{by}", line.label)));
            }
        }
        Ok(tips)
    }

    /// One chart for a page, unless it would be empty.
    pub fn chart(&self, lines: &[Line]) -> Result<Option<String>> {
        if !self.has_points(lines) {
            return Ok(None);
        }
        let mut svg = String::new();
        let root = SVGBackend::with_string(&mut svg, PANEL).into_drawing_area();
        let tips = self.draw(&root, &root, lines)?;
        root.present()?;
        drop(root);
        let tip = |((x, y), text): ((i32, i32), String)| {
            format!(
                r#"<circle class="tip" cx="{x}" cy="{y}" r="7"><title>{}</title></circle>"#,
                escaped(text)
            )
        };
        let tips = String::from_iter(tips.into_iter().map(tip));
        Ok(Some(svg.replace("</svg>", &(tips + "</svg>"))))
    }
}

/// A figure on its own, with a title and a legend.
pub fn picture(section: &Section, figure: &Figure) -> Result<String> {
    const WIDTH: i32 = 860;
    const ROW: i32 = 20;

    let lines = match &mut lines(figure)[..] {
        [only] if QUANTITIES.iter().all(|it| it.has_points(only)) => std::mem::take(only),
        _ => Err(format!("a picture needs 1 to {MOST_LINES} curves with sizes; see --only"))?,
    };
    let (mut places, mut x, mut y) = (Vec::new(), 8, 36);
    for line in &lines {
        let width = 56 + 7 * line.label.chars().take(WIDTH as usize).count() as i32;
        if x > 8 && x + width > WIDTH {
            (x, y) = (8, y + ROW);
        }
        places.push((x, y));
        x += width;
    }
    let (mut svg, top) = (String::new(), y + ROW / 2);
    let root = SVGBackend::with_string(&mut svg, (WIDTH as u32, top as u32 + 250));
    let root = root.into_drawing_area();
    write(&root, &format!("{} ({})", figure.title, section.title), (8, 12), 17, HPos::Left)?;
    write(&root, section.facts.first().map_or("", |it| it), (WIDTH - 24, 12), 15, HPos::Right)?;
    for (line, (x, y)) in lines.iter().zip(places) {
        line.stroke(&root, vec![(x, y), (x + 26, y)])?;
        line.mark(&root, (x + 13, y))?;
        write(&root, &line.label, (x + 32, y), 16, HPos::Left)?;
    }
    for (quantity, area) in QUANTITIES.iter().zip(root.split_vertically(top).1.split_evenly((1, 2)))
    {
        quantity.draw(&root, &area, &lines)?;
    }
    root.present()?;
    drop(root);
    Ok(svg)
}
