// Talks to the agent at argv[2] with both releases of the JavaScript SDK, and prints what it saw.
import { randomUUID } from "node:crypto";
import { ClientFactory as Factory03 } from "sdk03/client";
import { ClientFactory as Factory1 } from "sdk1/client";
import { Role, TaskState } from "sdk1";

const [url, token] = process.argv.slice(2);
const options = { serviceParameters: { Authorization: `Bearer ${token}` } };

const versions = {
  "0.3": {
    client: await new Factory03().createFromUrl(url),
    message: (text) => ({ kind: "message", role: "user", parts: [{ kind: "text", text }] }),
    text: (part) => part.text,
    state: (task) => task.status.state,
    event: (event) => event,
  },
  "1.0": {
    client: await new Factory1().createFromUrl(url),
    message: (value) => ({ role: Role.ROLE_USER, parts: [{ content: { $case: "text", value } }] }),
    text: (part) => part.content.value,
    state: (task) => TaskState[task.status.state],
    event: (event) => event.payload.value,
  },
};

const seen = {};
for (const [version, { client, message, text, state, event }] of Object.entries(versions)) {
  const saying = (words, taskId) => ({
    message: { ...message(words), messageId: randomUUID(), taskId },
  });
  const asked = await client.sendMessage(saying("ask"), options);
  await client.sendMessage(saying("Lyon", asked.id), options);
  const answered = await client.getTask({ id: asked.id }, options);
  let streamed = "";
  for await (const each of client.sendMessageStream(saying("nested"), options)) {
    const { artifact, append } = event(each);
    if (artifact) streamed = (append ? streamed : "") + artifact.parts.map(text).join("");
  }
  const paused = await client.sendMessage(saying("ask"), options);
  const canceled = await client.cancelTask({ id: paused.id }, options);
  seen[version] = [state(asked), text(answered.artifacts[0].parts[0]), streamed, state(canceled)];
}
console.log(JSON.stringify(seen));
