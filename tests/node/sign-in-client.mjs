// The official client, 1.x or 2.x: signs in, calls, refreshes. Prints each URL for a browser, then its results.
// Usage: URL GENERATION
import { once } from "node:events";
import { createServer } from "node:http";

const firstGeneration = process.argv[3] === "1";
const parts = firstGeneration
  ? ["index", "streamableHttp", "auth"].map((part) => `@modelcontextprotocol/sdk/client/${part}.js`)
  : ["@modelcontextprotocol/client"];
const { Client, StreamableHTTPClientTransport, UnauthorizedError } = Object.assign({}, ...(await Promise.all(parts.map((part) => import(part)))));

const url = new URL(process.argv[2]);
const listener = createServer((request, response) => {
  response.end("Back in the app");
  const { pathname, searchParams } = new URL(request.url, "http://127.0.0.1");
  if (pathname === "/done") listener.emit("answer", searchParams);
}).listen(0, "127.0.0.1");
await once(listener, "listening");

const kept = {};
let answer;
const authProvider = {
  redirectUrl: `http://127.0.0.1:${listener.address().port}/done`,
  clientMetadata: {
    client_name: "Notes",
    redirect_uris: ["http://127.0.0.1/done"],
    grant_types: ["authorization_code", "refresh_token"],
    token_endpoint_auth_method: "none",
  },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (discovery) => void (kept.discovery = discovery),
  redirectToAuthorization(page) {
    answer = once(listener, "answer");
    console.log(page.href);
  },
};

async function call(name) {
  for (;;) {
    const transport = new StreamableHTTPClientTransport(url, { authProvider });
    const client = new Client({ name: "notes", version: "1" });
    try {
      await client.connect(transport);
      return await client.callTool({ name, arguments: {} });
    } catch (error) {
      if (!(error instanceof UnauthorizedError)) throw error;
      const [parameters] = await answer;
      await transport.finishAuth(firstGeneration ? parameters.get("code") : parameters);
    } finally {
      await client.close();
    }
  }
}

const first = (await call("whoami")).structuredContent;
const refund = await call("refund").then((result) => result.content[0].text, (error) => error.message);
const spent = kept.tokens.refresh_token;
kept.tokens.access_token = "expired";
const last = (await call("whoami")).structuredContent;
console.log(JSON.stringify({ first, refund, last, rotated: kept.tokens.refresh_token !== spent }));
listener.close();
listener.closeAllConnections();
