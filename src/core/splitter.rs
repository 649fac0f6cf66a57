//! Guesses where to split a range of keys that is being listed, from the keys that have been seen.
//!
//! Any text is a correct cut, and a bad one costs one request. A cut keeps the start of the range's last key and raises
//! one letter of it, at a place that the whole last page had in common, so that each side is likely to have pages.

use std::collections::BTreeSet;

/// No cut has more letters, which keeps status small.
const MAX_DEPTH: usize = 128;
const MAX_ALPHABET: usize = 4096;
/// A cut is earned by this many full pages, so cuts add at most a third to a listing's requests.
const PAGES_FOR_A_CUT: usize = 3;
const LEARN_EVERY: usize = 64;

/// What keys have had at one position.
#[derive(Clone, Copy, Default)]
struct Place {
    first: Option<char>,
    varies: bool,
    /// A bit for each `class`.
    classes: u8,
}

fn class(letter: char) -> u8 {
    [letter.is_numeric(), letter.is_lowercase(), letter.is_uppercase()]
        .iter()
        .position(|is| *is)
        .map_or(8, |at| 1 << at)
}

/// How many letters two keys begin with alike.
pub fn shared_depth(one: &str, other: &str) -> usize {
    one.chars().zip(other.chars()).take_while(|(one, other)| one == other).count()
}

/// What is left of a range.
#[derive(Clone, Copy)]
pub struct Unlisted<'a> {
    pub after: &'a str,
    pub through: Option<&'a str>,
    /// The letters of its prefix.
    pub fixed: usize,
    /// The `shared_depth` of its last page's keys.
    pub depth: usize,
}

/// Why a cut is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// To list more at once, if that wastes little.
    Speed,
    /// To keep another replica busy, which is worth a cut among a page's own neighbours too.
    Helper,
}

/// A place at which a range can be cut, and the letters that may follow its own there.
struct Opening {
    at: usize,
    letter: char,
    choices: usize,
}

#[derive(Default)]
pub struct Splitter {
    places: Vec<Place>,
    alphabet: BTreeSet<char>,
    full_pages: usize,
    cuts: usize,
}

impl Splitter {
    /// `is_full`: its range goes on.
    pub fn learn<'a>(&mut self, page: impl DoubleEndedIterator<Item = &'a str> + Clone, is_full: bool) {
        self.full_pages += usize::from(is_full);
        for key in page.clone().step_by(LEARN_EVERY).chain(page.rev().take(1)) {
            for (at, letter) in key.chars().take(MAX_DEPTH).enumerate() {
                self.places.resize(self.places.len().max(at + 1), Place::default());
                let place = &mut self.places[at];
                place.varies |= *place.first.get_or_insert(letter) != letter;
                if letter.is_alphanumeric() {
                    place.classes |= class(letter);
                    self.alphabet.extend((self.alphabet.len() < MAX_ALPHABET).then_some(letter));
                }
            }
        }
    }

    /// Which of these ranges looks largest, and a cut that lies inside it. `None` if no cut is earned or worth trying.
    pub fn split<'a>(
        &mut self,
        ranges: impl Iterator<Item = (usize, Unlisted<'a>)>,
        need: Need,
    ) -> Option<(usize, String)> {
        if need == Need::Speed && (self.cuts + 1) * PAGES_FOR_A_CUT > self.full_pages {
            return None;
        }
        let deeper = |range: Unlisted<'a>| Unlisted { depth: range.depth + usize::from(need == Need::Helper), ..range };
        let openings = ranges.map(|(index, range)| (index, range.after, self.openings(deeper(range))));
        let (index, after, openings) =
            openings.max_by_key(|(.., openings)| (openings.len(), openings.first().map(|first| first.choices)))?;
        // Every other cut bisects a long stem, such as a hot prefix has, in place of going down it letter by letter.
        let Opening { at, letter, .. } = openings.get(openings.len().saturating_sub(3) / 2 * (self.cuts % 2))?;
        self.cuts += 1;
        Some((index, after.chars().take(*at).chain([*letter]).collect()))
    }

    /// From the shallowest, which parts the most keys.
    fn openings(&self, Unlisted { after, through, fixed, depth }: Unlisted<'_>) -> Vec<Opening> {
        let letters: Vec<char> = after.chars().take(depth.min(self.places.len())).collect();
        let parting = through.map_or(0, |through| shared_depth(after, through));
        let first = parting.max(fixed);
        let opening = |at: usize| {
            let (own, place) = (letters[at], self.places[at]);
            let is_inside_word =
                at >= first + 2 && !place.varies && letters[at - 2..=at].iter().all(|it| it.is_alphabetic());
            let bound = through.filter(|_| at == parting).and_then(|through| through.chars().nth(at));
            let fits = |letter: &char| bound.is_none_or(|bound| *letter < bound);
            let next =
                (own..=char::MAX).nth(1).filter(|next| fits(next) && own.is_alphanumeric() && !is_inside_word)?;
            let seen = self.alphabet.range(next..).copied().take_while(|letter| place.varies && fits(letter));
            let seen: Vec<_> = seen.filter(|letter| place.classes & class(*letter) != 0).collect();
            Some(Opening { at, letter: seen.get(seen.len() / 2).copied().unwrap_or(next), choices: seen.len() })
        };
        (first..letters.len()).filter_map(opening).collect()
    }
}
