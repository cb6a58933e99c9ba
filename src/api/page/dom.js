// Creates and updates DOM elements. Strings become text nodes, so they are never parsed as HTML.

/** @type {<T extends Element>(selector: string, type: new () => T) => T} */
const queryElement = (selector, type) => {
  const match = document.querySelector(selector);
  if (match instanceof type) return match;
  throw new Error(`the page has no ${selector}`);
};

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Content[]) => Element} */
const createElement = (tag, attributes, ...children) => {
  const isSvg = ["svg", "polygon", "polyline"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
};

/** @type {(node: Node) => boolean} */
const isSelected = (node) => {
  const selection = getSelection();
  return !!selection && !selection.isCollapsed && selection.containsNode(node, true);
};

/** @type {(node: Node) => string} */
const getNodeKey = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/** @type {(oldNode: Node, newNode: Node) => void} */
const patchNode = (oldNode, newNode) => {
  if (oldNode instanceof Element && newNode instanceof Element) {
    for (const name of oldNode.getAttributeNames()) {
      if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
    }
    for (const { name, value } of Array.from(newNode.attributes)) {
      if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
    }
    renderChildren(oldNode, Array.from(newNode.childNodes));
  } else if (oldNode.nodeValue !== newNode.nodeValue && !isSelected(oldNode)) {
    oldNode.nodeValue = newNode.nodeValue;
  }
};

/**
 * Replaces the children of `parent` with `content`. Reuses existing nodes with the same tag and
 * `data-key`, which preserves the focus and the text selection. The focus of a removed node moves to
 * its section. The rows of a list under the pointer keep their positions.
 * @type {(parent: Element, content: Content[]) => void}
 */
const renderChildren = (parent, content) => {
  const unmatchedNodes = Array.from(parent.childNodes);
  const nodes = content.map((item) => {
    const newNode = typeof item === "string" ? new Text(item) : item;
    const index = unmatchedNodes.findIndex((oldNode) => getNodeKey(oldNode) === getNodeKey(newNode));
    if (index < 0) return newNode;
    const [oldNode] = unmatchedNodes.splice(index, 1);
    patchNode(oldNode, newNode);
    return oldNode;
  });
  if (unmatchedNodes.some((node) => node.contains(document.activeElement))) {
    /** @type {HTMLElement | null} */ (parent.closest("[tabindex]"))?.focus({ preventScroll: true });
  }
  if (parent.matches(":is(ol, ul):hover") && matchMedia("(hover: hover)").matches) {
    unmatchedNodes.forEach((node) => node instanceof Element && node.classList.add("removed"));
    parent.append(...nodes.filter((node) => node.parentNode !== parent));
    return;
  }
  unmatchedNodes.forEach((node) => node.remove());
  if (nodes.every((node, index) => parent.childNodes[index] === node)) return;
  // Moving a node clears its focus and selection, so keep that node in position and move the
  // others.
  const pinnedIndex = nodes.findIndex((node) => node.contains(document.activeElement) || isSelected(node));
  parent.prepend(...nodes.slice(0, Math.max(0, pinnedIndex)));
  parent.append(...nodes.slice(pinnedIndex + 1));
};
