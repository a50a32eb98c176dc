// The tabs Gallery and Enrol.
const PAGE_SIZE = 50;
let pageOffset = 0, listingCount = 0;

const eraseEntries = reportErrors(async selection => {
  const path = `entries?${new URLSearchParams(selection)}`;
  const {total, summary} = await sendRequest(`${path}&dry_run=true`, {method: "DELETE"});
  if (!confirm(`Erase these entries?\n\n${summary.join("\n")}\n\nThis cannot be undone, and index will not add them again.`)) return;
  await sendRequest(`${path}&expected_count=${total}`, {method: "DELETE"});
  if (selection.pid) getPart("browse").pid.value = "";
  pageOffset = 0;
  await showTab("gallery");
});

function createEntryCard(entry) {
  const card = createCard(entry.thumbnail, [getEntryName(entry), ...describeSighting(entry)], {title: entry.key});
  const onclick = () => eraseEntries({key: entry.key});
  card.append(createElement("button", {textContent: "Erase", onclick}));
  return card;
}

refreshers.gallery = async () => {
  const query = readFields(getPart("browse")), listingNumber = ++listingCount;
  const {entries, total} = await sendRequest(`entries?offset=${pageOffset}&limit=${PAGE_SIZE}&${query}`);
  if (listingNumber !== listingCount) return;
  getPart("entries").replaceChildren(...entries.map(createEntryCard));
  getPart("shown").textContent = total ? `Entries ${pageOffset + 1} to ${pageOffset + entries.length} of ${formatCount(total)}.` : "No entry fits these options.";
  getPart("previous").disabled = !pageOffset;
  getPart("next").disabled = pageOffset + PAGE_SIZE >= total;
  getPart("erase-person").disabled = !(query.has("pid") && total);
};

const showPage = reportErrors(offset => {
  pageOffset = offset;
  return refreshers.gallery();
});

getPart("browse").addEventListener("input", () => showPage(0));
getPart("previous").addEventListener("click", () => showPage(pageOffset - PAGE_SIZE));
getPart("next").addEventListener("click", () => showPage(pageOffset + PAGE_SIZE));
getPart("erase-person").addEventListener("click", () => eraseEntries({pid: getPart("browse").pid.value}));

getPart("enrolment").addEventListener("submit", reportErrors(async ({target: form}) => {
  const fields = readFields(form);
  getPart("enrolled").textContent = "";
  for (const [index, file] of [...form.image.files].entries()) {
    const body = new FormData();
    for (const [name, value] of [...fields, ["image", file]]) body.append(name, value);
    const entry = await sendRequest("entries", {method: "POST", body});
    getPart("enrolled").textContent = `${index + 1} image(s) of ${getEntryName(entry)} enrolled.`;
  }
  form.reset();
  await loadLabels();
}));
