//! Takes a lifecycle configuration as XML, JSON or YAML, and gives one tree for all three.
//!
//! A name that occurs twice stays twice: keeping only the last, as most parsers do, could widen a filter.

use std::fmt;

use anyhow::{Context, bail, ensure};
use quick_xml::escape::unescape;
use quick_xml::events::Event;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// A configuration is six deep.
pub const MAX_DEPTH: usize = 16;
const MAX_NAME_BYTES: usize = 128;

/// An XML element or a JSON member. A JSON list is one node for each item, and null is no node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    /// `None` for a JSON object or an empty list.
    pub text: Option<String>,
    /// It is a JSON number with a point or an exponent, whose spelling is lost.
    pub is_float: bool,
    pub children: Vec<Node>,
    /// The names of the members that are null.
    pub nulls: Vec<String>,
}

pub fn json(text: &str) -> anyhow::Result<Vec<Node>> {
    Ok(serde_json::from_str::<Nodes>(text).context("cannot read it as JSON")?.0)
}

pub fn xml(text: &str) -> anyhow::Result<Node> {
    let mut reader = quick_xml::Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let root = elements(&mut reader).with_context(|| {
        let read = text.bytes().take(reader.buffer_position().try_into().unwrap_or(usize::MAX));
        format!("it is not valid XML at line {}", read.filter(|byte| *byte == b'\n').count() + 1)
    })?;
    ensure!(
        root.name.to_ascii_lowercase().ends_with("lifecycleconfiguration"),
        "the root element is {}, not LifecycleConfiguration",
        root.name
    );
    Ok(root)
}

fn elements(reader: &mut quick_xml::Reader<&[u8]>) -> anyhow::Result<Node> {
    let (mut document, mut open) = (Node::default(), Vec::<Node>::new());
    loop {
        let text = match reader.read_event()? {
            Event::Start(start) => {
                ensure!(open.len() < MAX_DEPTH, "elements are nested more than {MAX_DEPTH} deep");
                let name = start.local_name().into_inner().to_owned();
                for attribute in start.attributes() {
                    let key = attribute?.key;
                    let is_plumbing = key.as_namespace_binding().is_some() || key.prefix().is_some();
                    ensure!(is_plumbing, "{name} has an unknown attribute, {}", key.0);
                }
                open.push(Node { name, text: Some(String::new()), ..Node::default() });
                continue;
            }
            Event::End(_) => {
                let closed = open.pop();
                open.last_mut().unwrap_or(&mut document).children.extend(closed);
                continue;
            }
            Event::Text(text) => text.xml10_content(),
            Event::CData(text) => text.xml10_content(),
            Event::GeneralRef(entity) => unescape(&format!("&{};", entity.into_inner()))?.into_owned().into(),
            Event::Eof => break,
            _ => continue,
        };
        open.last_mut().unwrap_or(&mut document).text.get_or_insert_default().push_str(&text);
    }
    if let Some(node) = open.last() {
        bail!("{} is never closed", node.name);
    }
    let is_bare = document.text.is_none_or(|text| text.trim().is_empty());
    let root = document.children.pop().filter(|_| is_bare && document.children.is_empty());
    root.context("there must be one root element, and nothing outside it")
}

/// The nodes, still unnamed, that one JSON value stands for.
struct Nodes(Vec<Node>);

impl<'de> Deserialize<'de> for Nodes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Nodes {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self, E> {
        Ok(Self(vec![Node::scalar(value)]))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self, E> {
        Ok(Self(vec![Node::scalar(value)]))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self, E> {
        Ok(Self(vec![Node::scalar(value)]))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self, E> {
        Ok(Self(vec![Node { is_float: true, ..Node::scalar(value) }]))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Self, E> {
        Ok(Self(vec![Node::scalar(value)]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(nodes)) = items.next_element()? {
            self.0.extend(nodes);
        }
        Ok(Self(Node::list(self.0)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut object = Node::default();
        while let Some((name, Self(nodes))) = members.next_entry::<String, Self>()? {
            object.add(&name, nodes).map_err(de::Error::custom)?;
        }
        Ok(Self(vec![object]))
    }
}

impl Node {
    pub fn scalar(value: impl ToString) -> Self {
        Self { text: Some(value.to_string()), ..Self::default() }
    }

    /// An empty list is one empty node, which tells it from null.
    pub fn list(items: Vec<Self>) -> Vec<Self> {
        if items.is_empty() { vec![Self::default()] } else { items }
    }

    /// Adds a member, which is null if it has no nodes.
    pub fn add(&mut self, name: &str, nodes: Vec<Self>) -> anyhow::Result<()> {
        // The name is repeated for each item of a list.
        ensure!(name.len() <= MAX_NAME_BYTES, "a name is over {MAX_NAME_BYTES} bytes long");
        if nodes.is_empty() {
            self.nulls.push(name.to_owned());
        }
        self.children.extend(nodes.into_iter().map(|node| Self { name: name.to_owned(), ..node }));
        Ok(())
    }

    /// Gives each name below this node the spelling that it has in `known`, from any case and any word separator.
    pub fn respell(&mut self, known: &[&str]) {
        let letters = |name: &str| name.replace(['_', '-', ' '], "");
        for name in self.nulls.iter_mut().chain(self.children.iter_mut().map(|child| &mut child.name)) {
            let plain = letters(name);
            if let Some(known) = known.iter().find(|known| known.eq_ignore_ascii_case(&plain)) {
                *name = (*known).to_owned();
            }
        }
        self.children.iter_mut().for_each(|child| child.respell(known));
    }

    /// The members of an element that has no text of its own, all of which must be known.
    pub fn members(&self, known: &[&str]) -> anyhow::Result<Members<'_>> {
        let text = self.text.as_deref().unwrap_or_default().trim();
        ensure!(text.is_empty(), "{} holds the text {text:?} where elements belong", self.name);
        if let Some(unknown) = self.children.iter().find(|child| !known.contains(&child.name.as_str())) {
            let place = self.name.strip_suffix('s').unwrap_or(&self.name);
            bail!("{place} has an unknown element, {}", unknown.name);
        }
        Ok(Members(self))
    }

    /// Exactly as written, spaces included.
    pub fn literal(&self) -> anyhow::Result<&str> {
        // An unquoted prefix `1.10` would come out as the wider `1.1`.
        ensure!(!self.is_float, "{} must be in quotes", self.name);
        self.value()
    }

    /// Without the empty fraction of `7.0`. `7.000` stays as it is, since that is also how some write 7,000.
    pub fn number(&self) -> anyhow::Result<&str> {
        let text = self.value()?.trim();
        Ok([".0", ".00"].iter().find_map(|fraction| text.strip_suffix(fraction)).unwrap_or(text))
    }

    fn value(&self) -> anyhow::Result<&str> {
        self.text.as_deref().filter(|_| self.children.is_empty()).with_context(|| format!("{} must be text", self.name))
    }

    /// Whether it holds only what Go writes for fields that are not set.
    pub fn is_zero(&self) -> bool {
        let text = self.text.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
        (matches!(&*text, "" | "0" | "0.0" | "false") || text.starts_with("0001-01-01"))
            && self.children.iter().all(Self::is_zero)
    }
}

#[derive(Clone, Copy)]
pub struct Members<'a>(&'a Node);

impl<'a> Members<'a> {
    pub fn all(self, names: &[&str]) -> Vec<&'a Node> {
        self.0.children.iter().filter(|child| names.contains(&child.name.as_str())).collect()
    }

    /// The member that goes by one of these names.
    pub fn one(self, names: &[&str]) -> anyhow::Result<Option<&'a Node>> {
        match self.all(names)[..] {
            [_, second, ..] => bail!("{} has {} twice", self.0.name, second.name),
            ref found => Ok(found.first().copied()),
        }
    }

    /// The same, unless it is a zero value.
    pub fn set(self, names: &[&str]) -> anyhow::Result<Option<&'a Node>> {
        Ok(self.one(names)?.filter(|node| !node.is_zero() || !node.children.is_empty()))
    }

    pub fn literal(self, name: &str) -> anyhow::Result<&'a str> {
        self.one(&[name])?.map_or(Ok(""), Node::literal)
    }
}
