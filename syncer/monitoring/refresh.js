// Keeps the page up to date. It changes only what differs, so scrolling and selections stay.

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data === fresh.data) return;
    if (isSelected(old)) document.getElementById("held").hidden = false;
    else old.data = fresh.data;
    return;
  }
  if ("drawn" in old.dataset) return;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes], keys = new Set(wanted.map(keyOf));
  for (const child of [...old.childNodes]) if (!keys.has(keyOf(child))) child.remove();
  wanted.forEach((child, index) => {
    const present = old.childNodes[index] ?? null;
    if (present && keyOf(present) === keyOf(child)) update(present, child);
    else old.insertBefore(child, present);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

async function refresh() {
  let main = null;
  try {
    const address = `${location.origin}${location.pathname}?update`;
    const answer = await fetch(address, { signal: AbortSignal.timeout(10000) });
    main = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
  } catch {
    // The notice below says so.
  }
  setTimeout(refresh, 2000);
  document.getElementById("stale").hidden = Boolean(main);
  if (main) {
    document.getElementById("held").hidden = true;
    update(document.querySelector("main"), main);
    draw();
  }
}

setTimeout(refresh, 2000);
