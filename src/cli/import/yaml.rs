//! Takes YAML, and gives the nodes that JSON would. A value keeps its spelling, so a prefix `007` does not become `7`.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::core::lifecycle::native::tree::{MAX_DEPTH, Node};

/// How much aliases may repeat, in bytes of the tree.
const MAX_REPEATED: usize = 16 << 20;

/// The nodes of all its documents.
pub fn parse(text: &str) -> anyhow::Result<Vec<Node>> {
    let mut reader = Reader { events: Parser::new_from_str(text), anchors: BTreeMap::new(), repeated: 0, line: 1 };
    let mut nodes = Vec::new();
    while let Some(document) =
        reader.value(0).with_context(|| format!("cannot read it as YAML at line {}", reader.line))?
    {
        nodes.extend(document);
    }
    Ok(nodes)
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Vec<Node>>,
    repeated: usize,
    line: usize,
}

impl Reader<'_> {
    /// `None` at the end of a list, a mapping or the text.
    fn value(&mut self, depth: usize) -> anyhow::Result<Option<Vec<Node>>> {
        ensure!(depth < MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
        while let Some(next) = self.events.next_event() {
            let (event, span) = next.inspect_err(|error| self.line = error.marker().line())?;
            self.line = span.start.line();
            if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema_tag("str")) {
                bail!("the tag {} stands for a value that is not in the file", tag.original());
            }
            let anchor = event.anchor_id();
            let nodes = match event {
                Event::Scalar(text, ScalarStyle::Plain, _, None)
                    if ["", "~", "null", "Null", "NULL"].contains(&&*text) =>
                {
                    Vec::new()
                }
                Event::Scalar(text, ..) => vec![Node::scalar(text)],
                Event::SequenceStart(..) => self.list(depth + 1)?,
                Event::MappingStart(..) => vec![self.mapping(depth + 1)?],
                Event::Alias(anchor) => self.repeat(anchor)?,
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
                _ => continue,
            };
            self.anchors.extend(anchor.map(|anchor| (anchor, nodes.clone())));
            return Ok(Some(nodes));
        }
        Ok(None)
    }

    fn list(&mut self, depth: usize) -> anyhow::Result<Vec<Node>> {
        let mut items = Vec::new();
        while let Some(nodes) = self.value(depth)? {
            items.extend(nodes);
        }
        Ok(Node::list(items))
    }

    fn mapping(&mut self, depth: usize) -> anyhow::Result<Node> {
        let mut object = Node::default();
        while let Some(name) = self.value(depth)? {
            let [Node { text: Some(name), .. }] = &name[..] else { bail!("a name must be text") };
            object.add(name, self.value(depth)?.unwrap_or_default())?;
        }
        Ok(object)
    }

    fn repeat(&mut self, anchor: usize) -> anyhow::Result<Vec<Node>> {
        let nodes = self.anchors.get(&anchor).context("an alias is inside its own anchor")?;
        self.repeated += weight(nodes, 0)?;
        ensure!(self.repeated <= MAX_REPEATED, "its aliases repeat too much");
        Ok(nodes.clone())
    }
}

fn weight(nodes: &[Node], depth: usize) -> anyhow::Result<usize> {
    ensure!(depth < MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
    let own = |node: &Node| size_of::<Node>() * (1 + node.nulls.len()) + node.text.as_ref().map_or(0, String::len);
    nodes.iter().map(|node| Ok(own(node) + weight(&node.children, depth + 1)?)).sum()
}
