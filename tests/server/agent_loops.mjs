// Vercel's AI SDK through a tool loop on each API. It prints a line of JSON for each loop.
import {createAnthropic} from "@ai-sdk/anthropic";
import {createOpenAI} from "@ai-sdk/openai";
import {generateText, stepCountIs, streamText, tool} from "ai";
import {z} from "zod";

const [url, prompt] = process.argv.slice(2), settings = {baseURL: `${url}/v1`, apiKey: "none"};
const openai = createOpenAI(settings);
const models = {responses: openai("m"), chat: openai.chat("m"), messages: createAnthropic(settings)("m")};

for (const [api, model] of Object.entries(models)) {
  for (const isStreamed of [false, true]) {
    const calls = [];
    const double = tool({
      description: "Twice a number.",
      inputSchema: z.object({number: z.number()}),
      execute: ({number}) => { calls.push(number); return 2 * number; },
    });
    const options = {model, prompt, tools: {double}, stopWhen: stepCountIs(6)};
    const answer = await (isStreamed ? streamText(options) : await generateText(options)).text;
    console.log(JSON.stringify({loop: ["ai", api, isStreamed], calls, answer}));
  }
}
