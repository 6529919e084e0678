// Names and messages are put on the page as text. Only an answer is markup, which the server has rendered.
export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Changes only the nodes that differ, so that a selection in the others lasts.
export function patch(parent, nodes) {
  nodes.forEach((node, n) => {
    const old = parent.childNodes[n];
    if (!old) parent.append(node);
    else if (old.nodeType === Node.TEXT_NODE && node.nodeType === Node.TEXT_NODE) rewrite(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function rewrite(node, text) {
  let same = 0;
  while (same < node.length && node.data[same] === text[same]) same++;
  if (node.data !== text) node.replaceData(same, node.length - same, text.slice(same));
}

export const setText = (parent, text) => patch(parent, text ? [new Text(text)] : []);
