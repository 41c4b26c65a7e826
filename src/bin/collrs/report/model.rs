//! What a report shows. A *section* is one kind of run, a *figure* one kind of call in it, and a
//! *curve* one way of making that call, against size.

use crate::runner::timing::median;
use collrs::internal::JobStatistics;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Report {
    pub files: Vec<String>,
    pub sections: Vec<Section>,
    pub statistics: JobStatistics,
    /// What was read and cannot be drawn.
    pub remarks: Vec<String>,
}

#[derive(Default)]
pub struct Section {
    pub title: String,
    /// The machine, the versions and the like.
    pub facts: Vec<String>,
    /// There is one at least.
    pub figures: Vec<Figure>,
}

#[derive(Default)]
pub struct Figure {
    pub title: String,
    pub curves: Vec<Curve>,
    /// The rows that are in no curve, each with its reason.
    pub skipped: Vec<String>,
    pub wrong: Vec<String>,
}

/// What tells a figure's curves apart.
#[derive(Clone, Default, PartialEq)]
pub struct Source {
    pub name: String,
    pub file: String,
    /// The machine, if it was only simulated.
    pub simulated: Option<String>,
}

#[derive(Default)]
pub struct Curve {
    pub source: Source,
    /// By size. A size may have been measured several times.
    samples: BTreeMap<u64, Vec<Point>>,
}

#[derive(Clone)]
pub struct Point {
    pub bytes: u64,
    pub time_us: f64,
    pub bus_gb_per_s: f64,
    pub algorithm: Option<String>,
}

/// The first of `items` that is `wanted`, or else a new last one.
fn find_or_add<T: Default>(items: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> &mut T {
    let index = items.iter().position(wanted).unwrap_or_else(|| {
        items.push(T::default());
        items.len() - 1
    });
    &mut items[index]
}

impl Report {
    pub fn figure(&mut self, section: &str, facts: &[String], title: &str) -> &mut Figure {
        let found = find_or_add(&mut self.sections, |it| it.title == section);
        found.title = section.into();
        for fact in facts {
            find_or_add(&mut found.facts, |it| it == fact).clone_from(fact);
        }
        let figure = find_or_add(&mut found.figures, |it| it.title == title);
        figure.title = title.into();
        figure
    }

    /// Keeps the figures whose title and section's have all of `words`.
    pub fn keep(&mut self, words: &str) {
        let split = |text: &str| {
            let words = text.split([' ', ',', ':', ';']).filter(|word| !word.is_empty());
            Vec::from_iter(words.map(str::to_lowercase))
        };
        let wanted = split(words);
        for Section { title, figures, .. } in &mut self.sections {
            figures.retain(|figure| {
                let own = split(&format!("{title} {}", figure.title));
                wanted.iter().all(|word| own.contains(word))
            });
        }
        self.sections.retain(|section| !section.figures.is_empty());
    }
}

impl Figure {
    pub fn add(&mut self, source: Source, point: Point) {
        let curve = find_or_add(&mut self.curves, |it| it.source == source);
        curve.source = source;
        curve.samples.entry(point.bytes).or_default().push(point);
    }

    /// The machines that were simulated.
    pub fn machines(&self) -> Vec<&str> {
        let mut machines = Vec::new();
        for machine in self.curves.iter().filter_map(|it| it.source.simulated.as_deref()) {
            *find_or_add(&mut machines, |it| *it == machine) = machine;
        }
        machines
    }

    /// `curve`'s name, and its file's if that is all that tells it from another.
    pub fn name_of(&self, curve: &Curve) -> String {
        let Source { name, file, simulated } = &curve.source;
        let alike = |it: &&Curve| it.source.name == *name && it.source.simulated == *simulated;
        match self.curves.iter().filter(alike).count() {
            1 => name.clone(),
            _ => format!("{name} ({file})"),
        }
    }
}

impl Curve {
    /// In order of size, with the medians where a size has several.
    pub fn points(&self) -> Vec<Point> {
        let middle = |all: &Vec<Point>| Point {
            time_us: median(all.iter().map(|it| it.time_us).collect()),
            bus_gb_per_s: median(all.iter().map(|it| it.bus_gb_per_s).collect()),
            ..all[0].clone()
        };
        self.samples.values().map(middle).collect()
    }
}
