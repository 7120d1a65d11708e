// One set of listeners serves every program in a document.
(() => {
  if (document.tdslListens) return;
  document.tdslListens = true;
  const on = (type, selector, handle) =>
    document.addEventListener(type, (event) => {
      const target = event.target.closest?.(`.tdsl ${selector}`);
      if (target) handle(target, target.closest(".tdsl"), event);
    }, { capture: true }); // "toggle" does not bubble
  const kernels = (page) => [...page.querySelectorAll("[data-kernel]")];
  const named = (page, name) => kernels(page).find((each) => each.dataset.kernel === name);

  // A line of source and the IR that came from it light up together.
  const light = (line, page) => {
    const places = line.dataset.places.split("|");
    for (const each of page.querySelectorAll("[data-places]"))
      each.classList.toggle("lit", each.dataset.places.split("|").some((p) => places.includes(p)));
  };
  on("mouseover", "[data-places]", light);
  on("click", "[data-places]", (line, page) => {
    light(line, page);
    for (const pane of page.querySelectorAll("pre")) {
      const first = pane.querySelector(".lit");
      if (first && !pane.contains(line)) pane.scrollTop = first.offsetTop - 40;
    }
  });

  on("click", "[data-open]", (shape, page) => {
    const kernel = named(page, shape.dataset.open);
    if (!kernel) return;
    page.querySelector("[name=view]").checked = kernel.open = true;
    kernel.hidden = false;
    kernel.scrollIntoView({ block: "nearest" });
  });
  on("toggle", "[data-kernel]", (kernel, page) => {
    const blank = kernel.querySelector("[data-like]");
    blank?.replaceWith(named(page, blank.dataset.like).querySelector(".split").cloneNode(true));
  });
  on("input", "[type=search]", (box, page) => {
    const wanted = box.value.toLowerCase();
    for (const each of kernels(page)) each.hidden = !each.textContent.toLowerCase().includes(wanted);
  });
  on("change", "[type=checkbox]", (box, page) => {
    const slowest = kernels(page).sort((a, b) => b.dataset.seconds - a.dataset.seconds);
    slowest.forEach((each, rank) => (each.style.order = box.checked ? rank : ""));
  });
  on("submit", "form", (form, page, event) => event.preventDefault());
})();
