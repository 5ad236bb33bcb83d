import com.sun.net.httpserver.HttpServer;
import io.fabric8.kubernetes.api.model.GenericKubernetesResource;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.KubernetesClientException;
import io.fabric8.kubernetes.client.dsl.base.PatchContext;
import io.fabric8.kubernetes.client.dsl.base.PatchType;
import io.fabric8.kubernetes.client.dsl.base.ResourceDefinitionContext;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderCallbacks;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderElectionConfigBuilder;
import io.fabric8.kubernetes.client.extended.leaderelection.resourcelock.ConfigMapLock;
import io.fabric8.kubernetes.client.extended.leaderelection.resourcelock.LeaseLock;
import io.fabric8.kubernetes.client.informers.ResourceEventHandler;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.time.Duration;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.locks.ReentrantLock;

/** An operator on fabric8. README.md says what it does. */
public class Operator {
  static final ResourceDefinitionContext WIDGETS = new ResourceDefinitionContext.Builder()
      .withGroup("example.com").withVersion("v1").withKind("Widget").withPlural("widgets").withNamespaced(true).build();
  /** Held during a step. On SIGTERM it is taken for good, so that no other step begins. */
  static final ReentrantLock STEP = new ReentrantLock(true);
  static volatile boolean stopping;
  static volatile Runnable resign = () -> {};

  static void listen(String variable) throws IOException {
    if (System.getenv(variable) == null) return;
    String[] addr = System.getenv(variable).split(":");
    HttpServer server = HttpServer.create(new InetSocketAddress(addr[0], Integer.parseInt(addr[1])), 0);
    server.createContext("/", call -> {
      call.sendResponseHeaders(200, -1);
      call.close();
    });
    server.start();
  }

  static void serve(KubernetesClient client, GenericKubernetesResource widget) throws InterruptedException {
    if (widget.get("status", "served") != null) return;
    System.out.println("effect: " + widget.getMetadata().getName());
    Number seconds = widget.get("spec", "blockSeconds");
    if (seconds != null) Thread.sleep(seconds.longValue() * 1000);
    client.genericKubernetesResources(WIDGETS).resource(widget)
        .patch(PatchContext.of(PatchType.JSON_MERGE), "{\"status\": {\"served\": true}}");
  }

  static void work(KubernetesClient client) throws IOException, InterruptedException {
    listen("LEADER_ADDR");
    BlockingQueue<GenericKubernetesResource> queue = new LinkedBlockingQueue<>();
    var informer = client.genericKubernetesResources(WIDGETS).inAnyNamespace().inform(new ResourceEventHandler<>() {
      public void onAdd(GenericKubernetesResource widget) { queue.add(widget); }
      public void onUpdate(GenericKubernetesResource before, GenericKubernetesResource widget) {}
      public void onDelete(GenericKubernetesResource widget, boolean unknown) {}
    });
    informer.stopped().whenComplete((nothing, error) -> die("the informer has stopped: " + error));
    while (true) {
      GenericKubernetesResource widget = queue.take();
      STEP.lock();
      try {
        serve(client, widget);
      } catch (KubernetesClientException error) {
        System.err.println(error);
        Thread.sleep(1000);
        queue.add(widget);
      } finally {
        STEP.unlock();
      }
    }
  }

  /** A name that ends in `-map` is a ConfigMap's, and the elector then has POD_NAME in its identity. */
  static void awaitLeadership(KubernetesClient client, String lease) throws InterruptedException {
    CountDownLatch elected = new CountDownLatch(1);
    var config = new LeaderElectionConfigBuilder()
        .withName(lease)
        .withLock(lease.endsWith("-map")
            ? new ConfigMapLock("default", lease, System.getenv("POD_NAME") + "_" + UUID.randomUUID())
            : new LeaseLock("default", lease, UUID.randomUUID().toString()))
        .withLeaseDuration(Duration.ofSeconds(15))
        .withRenewDeadline(Duration.ofSeconds(10))
        .withRetryPeriod(Duration.ofSeconds(2))
        .withReleaseOnCancel(true)
        .withLeaderCallbacks(new LeaderCallbacks(elected::countDown, () -> die("lost the election"), leader -> {}))
        .build();
    var election = client.leaderElector().withConfig(config).build().start();
    resign = () -> election.cancel(true);
    elected.await();
    System.out.println("leading");
  }

  static void die(String cause) {
    if (stopping) return;
    System.err.println(cause);
    Runtime.getRuntime().halt(1);
  }

  public static void main(String[] arguments) {
    try {
      Thread.sleep(Long.parseLong(System.getenv().getOrDefault("START_SECONDS", "0")) * 1000);
      KubernetesClient client = new KubernetesClientBuilder().build();
      Runtime.getRuntime().addShutdownHook(new Thread(() -> {
        STEP.lock();
        stopping = true;
        resign.run();
      }));
      listen("HTTP_ADDR");
      if (System.getenv("ELECTION") != null) awaitLeadership(client, System.getenv("ELECTION"));
      work(client);
    } catch (Exception error) {
      error.printStackTrace();
      die("cannot go on");
    }
  }
}
