//! Algorithms that the user asked for by name.

use super::Algorithm;
use crate::error::{Error, Result};
use crate::types::Collective;

/// The value of `COLLRS_ALGO`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forced([Option<Algorithm>; Collective::ALL.len()]);

impl Forced {
    /// Reads a list such as `broadcast:ring,allreduce:two-shot`. A bare name applies to every
    /// collective that has it and is not named in the list; otherwise the later entry wins.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_list(text).map_err(|error| error.context("COLLRS_ALGO"))
    }

    fn parse_list(text: &str) -> Result<Self> {
        let (mut named, mut bare) = (Self::default(), Self::default());
        for entry in text.split([',', ';']).filter(|entry| !entry.trim().is_empty()) {
            if let Some((collective, name)) = entry.split_once([':', '=']) {
                let all = Collective::ALL.iter().copied();
                let collective = find("collective", collective, all, Collective::name)?;
                let what = format!("{collective} algorithm");
                let algorithm = find(&what, name, Algorithm::of(collective), Algorithm::name)?;
                named.0[collective as usize] = Some(algorithm);
            } else {
                let all = Algorithm::ALL.iter().copied();
                let algorithm = find("algorithm", entry, all, Algorithm::name)?;
                for &collective in Collective::ALL {
                    if Algorithm::of(collective).any(|other| other == algorithm) {
                        bare.0[collective as usize] = Some(algorithm);
                    }
                }
            }
        }
        Ok(Self(std::array::from_fn(|index| named.0[index].or(bare.0[index]))))
    }

    pub fn get(&self, collective: Collective) -> Option<Algorithm> {
        self.0[collective as usize]
    }
}

/// The one of `choices` that `text` names, whatever its case, spaces, hyphens and underscores.
pub fn find<T: Copy>(
    what: &str,
    text: &str,
    choices: impl IntoIterator<Item = T>,
    name: fn(T) -> &'static str,
) -> Result<T> {
    let plain = |text: &str| {
        text.replace(|c: char| c.is_whitespace() || c == '-' || c == '_', "").to_lowercase()
    };
    let (wanted, choices) = (plain(text), Vec::from_iter(choices));
    choices.iter().copied().find(|&choice| plain(name(choice)) == wanted).ok_or_else(|| {
        let valid = Vec::from_iter(choices.into_iter().map(name)).join(", ");
        Error::argument(format!("unknown {what} {:?}; the valid ones are {valid}", text.trim()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn names_are_read_loosely() {
        let forced = Forced::parse(" Broadcast : RING, all_reduce:TwoShot,").unwrap();
        assert_eq!(forced.get(Collective::Broadcast), Some(Algorithm::Ring));
        assert_eq!(forced.get(Collective::AllReduce), Some(Algorithm::TwoShot));
        assert_eq!(forced.get(Collective::Reduce), None);
        assert_eq!(Forced::parse(" ").unwrap(), Forced::default());
    }

    #[test]
    fn a_bare_name_yields_to_a_named_collective() {
        for text in ["ring,allreduce:flat", "allreduce:flat,ring"] {
            let forced = Forced::parse(text).unwrap();
            assert_eq!(forced.get(Collective::AllReduce), Some(Algorithm::Flat));
            assert_eq!(forced.get(Collective::AllGather), Some(Algorithm::Ring));
            assert_eq!(forced.get(Collective::Barrier), None);
        }
    }

    #[test]
    fn an_unknown_name_lists_the_valid_ones() {
        for (text, expected) in [
            ("tree", "algorithm \"tree\"; the valid ones are direct, one-shot"),
            ("gather:ring", "gather algorithm \"ring\"; the valid ones are direct, binomial"),
            ("gather:", "gather algorithm \"\""),
            ("scan:ring", "collective \"scan\"; the valid ones are allreduce, broadcast"),
        ] {
            let error = Forced::parse(text).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            let expected = format!("COLLRS_ALGO: unknown {expected}");
            assert!(error.to_string().starts_with(&expected), "{error}");
        }
    }

    #[test]
    fn every_name_round_trips() {
        for &collective in Collective::ALL {
            for algorithm in Algorithm::of(collective) {
                let forced = Forced::parse(&format!("{collective}:{algorithm}")).unwrap();
                assert_eq!(forced.get(collective), Some(algorithm));
            }
        }
    }
}
