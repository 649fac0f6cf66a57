//! Reads a reply into a bounded tree that keeps document order and every space, and writes a request's elements.

use std::fmt::{self, Write};

use quick_xml::Reader;
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::Event;

use crate::store::{Result, bad_response};

const MAX_DEPTH: usize = 16;
const MAX_ELEMENTS: usize = 300_000;

#[derive(Debug, Default)]
pub struct Element {
    pub name: String,
    pub text: String,
    pub children: Vec<Element>,
}

impl Element {
    /// `None` unless `document` is well-formed, whole and within the limits.
    pub fn parse(document: &[u8]) -> Option<Self> {
        let mut reader = Reader::from_str(std::str::from_utf8(document).ok()?);
        reader.config_mut().expand_empty_elements = true;
        let (mut open, mut count) = (Vec::<Self>::new(), 0);
        loop {
            match (reader.read_event().ok()?, open.last_mut()) {
                (Event::Start(start), _) => {
                    count += 1;
                    if open.len() == MAX_DEPTH || count > MAX_ELEMENTS {
                        return None;
                    }
                    open.push(Self { name: start.local_name().as_ref().to_owned(), ..Self::default() });
                }
                (Event::End(_), _) => {
                    let element = open.pop()?;
                    match open.last_mut() {
                        Some(parent) => parent.children.push(element),
                        None => return Some(element),
                    }
                }
                (Event::Text(text), Some(element)) => element.text.push_str(&text.into_inner()),
                (Event::CData(text), Some(element)) => element.text.push_str(&text.into_inner()),
                (Event::GeneralRef(reference), Some(element)) => match reference.resolve_char_ref().ok()? {
                    Some(letter) => element.text.push(letter),
                    None => element.text.push_str(resolve_xml_entity(&reference)?),
                },
                (Event::Eof | Event::DocType(_), _) => return None,
                _ => {}
            }
        }
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().find(|child| child.name == name)
    }

    /// A child's text, unless it is missing or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.child(name).map(|child| child.text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn need(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| bad_response(format!("the store's answer has no {name}")))
    }

    pub fn value<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        self.need(name)?.parse().map_err(|_| bad_response(format!("the store's answer has an unreadable {name}")))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("true")
    }
}

/// Whether XML 1.0 can carry the text.
pub fn fits_xml(text: &str) -> bool {
    text.chars().all(|letter| matches!(letter, '\t' | '\n' | '\r' | ' '..='\u{FFFD}' | '\u{10000}'..))
}

/// Writes an element with this name and text, and nothing if there is no text.
pub struct Leaf<'a>(pub &'static str, pub Option<&'a str>);

impl fmt::Display for Leaf<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(name, Some(text)) = self else { return Ok(()) };
        write!(out, "<{name}>")?;
        for letter in text.chars() {
            match letter {
                '<' => out.write_str("&lt;"),
                '>' => out.write_str("&gt;"),
                '&' => out.write_str("&amp;"),
                '"' => out.write_str("&quot;"),
                '\'' => out.write_str("&apos;"),
                // A parser turns each kind of line end into `\n`, which would name another key.
                '\r' | '\n' | '\u{85}' | '\u{2028}' => write!(out, "&#x{:X};", u32::from(letter)),
                _ => out.write_char(letter),
            }?;
        }
        write!(out, "</{name}>")
    }
}
