// Line numbers and indentation for source fields. They stay plain textareas, so Tab still moves on and undo works.
"use strict";

for (const editor of document.querySelectorAll("textarea.editor")) {
  const frame = Object.assign(document.createElement("div"), { className: "numbered" });
  const gutter = Object.assign(document.createElement("pre"), { ariaHidden: "true" });
  const follow = () => (gutter.scrollTop = editor.scrollTop);
  const number = () => {
    gutter.textContent = editor.value.split("\n").map((_, index) => index + 1).join("\n");
    follow();
  };
  editor.replaceWith(frame);
  frame.append(editor, gutter);
  number();
  editor.addEventListener("input", number);
  editor.addEventListener("scroll", follow);
  editor.addEventListener("beforeinput", (event) => {
    if (event.inputType !== "insertLineBreak") return;
    const line = editor.value.slice(0, editor.selectionStart).split("\n").at(-1);
    const indent = line.match(/^[ \t]*/)[0] + (/[:{]\s*$/.test(line) ? "    " : "");
    if (!indent) return;
    event.preventDefault();
    document.execCommand("insertText", false, `\n${indent}`); // The one way to insert text that undo knows of.
  });
}
