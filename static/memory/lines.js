// A click on a line's number chooses that line in the annotation form.
"use strict";

document.addEventListener("click", ({ target }) => {
  const line = document.getElementById("id_line");
  if (!line || !target.matches("#annotations a[data-n]")) return;
  line.value = target.dataset.n;
  setTimeout(() => document.getElementById("id_text").focus({ preventScroll: true }));
});
