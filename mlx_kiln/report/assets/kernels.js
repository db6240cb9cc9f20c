// A kernel's source, in the details or filling the window.

const COMMENTS = String.raw`//.*|^\s*#.*`;
const KEYWORDS =
  "const|for|if|else|return|void|bool|float|half|u?int|u?long|" +
  "device|threadgroup|constant|template|struct|inline";
const TOKENS = new RegExp(String.raw`(${COMMENTS})|\b(${KEYWORDS})\b`, "gm");

function highlighted(source) {
  const styles = [null, "dim", "accent"];
  return source
    .split(TOKENS)
    .map((text, index) => (index % 3 && text ? element("span", styles[index % 3], text) : text));
}

// The whole text, as it is compiled. The helpers that come before the entry point are paler.
function listing(name) {
  const source = data.kernels[name];
  const start = Math.max(source.indexOf("[[kernel]]"), 0);
  return element(
    "pre",
    "",
    element("span", "helpers", highlighted(source.slice(0, start))),
    element("span", "entry", highlighted(source.slice(start))),
  );
}

function copyButton(name, text) {
  const made = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(data.kernels[name]);
      made.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(text);
      made.textContent = "Selected";
    }
  });
  made.onblur = () => {
    made.textContent = "Copy";
  };
  return made;
}

function kernelBox(name, action, ...notes) {
  const text = listing(name);
  const bar = element("div", "bar", element("b", "code", name), copyButton(name, text), action);
  text.tabIndex = 0;
  return element("div", "kernel", bar, notes, text);
}

function kernelDetails([name, calls]) {
  const launches = calls.map(([, parameters]) => element("p", "dim code", parameters));
  return kernelBox(
    name,
    button("Enlarge", () => go({ kernel: name })),
    launches,
  );
}

function showKernel(dialog, name) {
  if (!Object.hasOwn(data.kernels, name)) return dialog.close();
  dialog.replaceChildren(
    kernelBox(
      name,
      button("Close", () => go({ kernel: "" })),
    ),
  );
  if (!dialog.open) dialog.showModal();
  dialog.querySelector(".entry").scrollIntoView();
}
