//! One rank of a benchmark: makes each suite's communicators, measures, and on rank 0 reports.

use super::args::{Args, Location};
use super::results::{self, Against, Document, Row};
use super::suite::{Suite, Variant};
use super::table::Table;
use crate::runner::buffers::{self, Buffers};
use crate::runner::case::Case;
use crate::runner::communicator::Communicator;
use crate::runner::device::Device;
use crate::runner::library::Library;
use crate::runner::measure::{Bench, Contender};
use crate::runner::options::settings;
use crate::text::{Result, say};
use collrs::internal::config::environment;
use std::fs::File;
use std::io::{self, Write};

/// How often variants take turns.
const ROUNDS: usize = 5;

struct Benchmark<'a> {
    args: &'a Args,
    bench: Bench<'a>,
    /// The other library's name and communicator.
    rival: Option<(&'a str, &'a Communicator)>,
    document: Document,
    table: Option<Table>,
}

pub fn run(args: &Args) -> Result {
    let world = Communicator::from_env(Library::own())?;
    let (rank, ranks) = (world.rank(), world.size());
    if ranks == 1 && !args.ranks.as_rank {
        say("this is the only rank; pass -n, or start the command with a launcher");
    }
    let plan = args.plan(ranks)?;
    let shape = world.shape()?;
    if let Some(suite) = args.suite.iter().find(|suite| suite.needs_kernels())
        && !shape.hosts.parse().is_ok_and(|ranks: usize| ranks > 1)
    {
        return Err(format!("--suite {suite} needs several ranks on one host, not {shape}").into());
    }
    let local_rank = collrs::internal::ffi::bench::local_rank(world.handle())?;
    let size = buffers::size_for(plan.iter().flat_map(|part| &part.1), local_rank + 1)?;
    let cannot_write =
        |error| format!("cannot write {}: {error}", args.out.as_deref().unwrap_or(""));
    let file = args.out.as_ref().filter(|_| rank == 0).map(File::create);
    let file = file.transpose().map_err(cannot_write)?;
    let device = (args.device == Location::Cuda).then(|| Device::open(local_rank, size));
    let buffers =
        Buffers::new([size; 2], args.mapped.then_some(world.library()), device.transpose()?)?;

    let (mut rival, mut against) = (None, None);
    if let Some((path, library)) = args.against.as_ref().zip(args.rival()?) {
        against = Some(Against { library: path.clone(), version: library.version()? });
        rival = Some(world.through(library).map_err(|error| error + args.hint())?);
    }
    let document = Document {
        format: results::FORMAT,
        version: results::VERSION,
        collrs: env!("CARGO_PKG_VERSION"),
        ranks,
        job: shape.to_string(),
        memory: args.memory(),
        root: args.root,
        against,
        rows: Vec::new(),
    };
    let mut benchmark = Benchmark {
        args,
        bench: Bench { world: &world, buffers, budget: args.time },
        rival: args.against.as_deref().map(file_name).zip(rival.as_ref()),
        table: (rank == 0 && !args.json).then(|| Table::begin(&document)).transpose()?,
        document,
    };
    let outcome = plan.iter().try_for_each(|(suite, cases)| {
        let mut operations = cases.chunk_by(|case, next| case.operation == next.operation);
        operations.try_for_each(|cases| benchmark.measure(*suite, cases))
    });

    // What was measured before a failure is still worth having.
    let Benchmark { document, table, .. } = benchmark;
    let json = || serde_json::to_string_pretty(&document).expect("plain data has a JSON form");
    if let Some(mut file) = file {
        writeln!(file, "{}", json()).map_err(cannot_write)?;
    }
    outcome.map_err(|error| format!("rank {rank}: {error}"))?;
    rival.into_iter().chain([world]).try_for_each(Communicator::destroy)?;
    match table {
        Some(mut table) => table.end()?,
        None if rank == 0 => writeln!(io::stdout(), "{}", json())?,
        None => return Ok(()),
    }
    match document.rows.iter().filter(|row| row.wrong > 0).count() {
        0 => Ok(()),
        wrong => {
            let rows = document.rows.len();
            Err(format!("{wrong} of {rows} rows had wrong results{}", args.hint()).into())
        }
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Benchmark<'_> {
    /// A communicator for `variant`, unless the job's own will do. That one was made before CUDA
    /// was initialised, and has more use than a variant that is `compared` with others should.
    fn communicator(&self, variant: &Variant, compared: bool) -> Result<Option<Communicator>> {
        let same = |(name, value): &(&str, String)| environment(name).unwrap_or_default() == *value;
        if !compared && self.args.device == Location::Host && variant.overrides.iter().all(same) {
            return Ok(None);
        }
        Ok(Some(self.bench.world.duplicate(&variant.name, settings(&variant.overrides)?)?))
    }

    /// `cases` share their operation.
    fn measure(&mut self, suite: Suite, cases: &[Case]) -> Result {
        let (world, Args { values, root, .. }) = (self.bench.world, self.args);
        let variants = suite.variants(world, cases[0].operation, values, *root)?;
        let compared = variants.len() > 1 || self.rival.is_some();
        // Variants that differ in their root alone share a communicator.
        let alike = || variants.chunk_by(|variant, next| variant.overrides == next.overrides);
        let comms = alike()
            .map(|group| self.communicator(&group[0], compared))
            .collect::<Result<Vec<_>>>()?;
        let mut columns = Vec::new();
        for (group, comm) in alike().zip(&comms) {
            let comm = comm.as_ref().unwrap_or(world);
            columns
                .extend(group.iter().map(|it| (&it.name[..], Contender { comm, root: it.root })));
        }
        columns.extend(self.rival.map(|(name, comm)| (name, Contender { comm, root: *root })));
        let (names, contenders): (Vec<_>, Vec<_>) = columns.into_iter().unzip();

        let rounds = if compared { ROUNDS } else { 1 };
        for case in cases {
            let all = self.bench.measure(case, &contenders, rounds)?;
            let row = |(name, own): (&&str, _)| Row::new(suite, name, case, own, &all[0]);
            let rows = Vec::from_iter(names.iter().zip(&all).map(row));
            if let Some(table) = &mut self.table {
                table.add(&rows)?;
            }
            self.document.rows.extend(rows);
        }
        Ok(comms.into_iter().flatten().try_for_each(Communicator::destroy)?)
    }
}
